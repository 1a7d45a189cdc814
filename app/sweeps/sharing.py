"""Divide this machine's GPUs and cores among jobs that run at the same time."""

import os
from dataclasses import dataclass

import psutil

from app.config.schema import Config
from app.core.distributed.placement import Placement
from app.core.system.machine import cores_per_rank
from app.launch.gpus import find_gpus


@dataclass(frozen=True)
class Grant:
    """The GPUs and threads that one job gets."""

    gpus: list[int]  # as this process numbers them
    ranks: int
    threads: int  # for each rank
    environment: dict[str, str]  # variables that limit the job to these GPUs and threads

    @property
    def cores(self) -> int:
        return self.ranks * self.threads


@dataclass(frozen=True)
class Machine:
    """The GPUs and cores that this machine has to hand out."""

    gpus: list[int]  # only those that torch can use
    cores: int
    physical_cores: int  # hyperthreads do not speed up torch's kernels

    @classmethod
    def find(cls, with_gpus: bool) -> "Machine":
        cores, gpus = cores_per_rank(1), []
        if with_gpus:
            found = find_gpus()
            # A job can be given a MIG slice only by a name from the user's CUDA_VISIBLE_DEVICES.
            count = found.count if _visible_variable() in os.environ else found.by_default
            gpus = [gpu for gpu in range(count) if gpu not in found.faults]
        return cls(gpus, cores, min(cores, psutil.cpu_count(logical=False) or cores))

    def grant(
        self, config: Config, alone: Placement, at_once: int | None, held: list[Grant]
    ) -> Grant | None:
        """Return the GPUs and threads for a job, or None if it must wait for running jobs.

        `alone` is the placement that the job would have on its own, and `held` has the grants of
        the running jobs. `at_once` limits the number of jobs, and is None for auto.
        """
        if at_once and len(held) >= at_once:
            return None
        threads = self._threads(config, alone, at_once)
        # NumPy reads OMP_NUM_THREADS too. A job whose thread count is fixed keeps its environment,
        # so that it computes the same bits as when it runs alone.
        has_fixed_threads = config.threads or config.exact or "OMP_NUM_THREADS" in os.environ
        environment = {} if has_fixed_threads else {"OMP_NUM_THREADS": str(threads)}
        if not alone.gpus:
            grant = Grant([], alone.ranks_per_node, threads, environment)
            busy = sum(other.cores for other in held if not other.gpus)
            fits = not busy or busy + grant.cores <= self.cores
            return grant if at_once or fits else None
        free = [gpu for gpu in self.gpus if not any(gpu in other.gpus for other in held)]
        if isinstance(config.devices, list):
            gpus = [gpu for gpu in alone.gpus if gpu in free]
        else:
            gpus = free[: len(alone.gpus)]
            environment[_visible_variable()] = ",".join(map(_visible_name, gpus))
        if len(gpus) < len(alone.gpus):
            return None
        return Grant(gpus, alone.ranks_per_node, threads, environment)

    def _threads(self, config: Config, alone: Placement, at_once: int | None) -> int:
        """Return the number of threads for each of the job's ranks.

        The count changes rounding, so it never depends on which other jobs are running.
        """
        if config.threads or config.exact:
            return config.threads or 1
        if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            return max(1, int(asked))
        if alone.gpus:
            return max(1, self.physical_cores // len(self.gpus))
        return max(1, self.physical_cores // (at_once * alone.ranks_per_node)) if at_once else 1


def _visible_variable() -> str:
    """Return the variable that selects GPUs. ROCm obeys CUDA's, unless its own is set."""
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def _visible_name(gpu: int) -> str:
    """Return the entry that selects this GPU in a child's CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get(_visible_variable())
    return str(gpu) if visible is None else visible.split(",")[gpu].strip()
