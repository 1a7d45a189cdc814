"""Which of this machine's GPUs and how many of its cores each of several jobs gets."""

import os
from dataclasses import dataclass

import psutil

from app.config.schema import Config
from app.core.distributed.placement import Placement
from app.core.system.machine import cores_a_rank
from app.launch.gpus import find_gpus


@dataclass(frozen=True)
class Grant:
    gpus: list[int]  # as this process numbers them
    ranks: int
    threads: int  # a rank
    environment: dict[str, str]  # which keeps the job to them

    @property
    def cores(self) -> int:
        return self.ranks * self.threads


@dataclass(frozen=True)
class Machine:
    gpus: list[int]  # that torch can drive
    cores: int
    physical_cores: int  # hyperthreads do not speed up torch's kernels

    @classmethod
    def find(cls, with_gpus: bool) -> "Machine":
        cores, gpus = cores_a_rank(1), []
        if with_gpus:
            found = find_gpus()
            # A slice of MIG can be handed on only by the name that the user has listed.
            count = found.count if _visible_variable() in os.environ else found.by_default
            gpus = [gpu for gpu in range(count) if gpu not in found.faults]
        return cls(gpus, cores, min(cores, psutil.cpu_count(logical=False) or cores))

    def grant(
        self, config: Config, alone: Placement, at_once: int | None, held: list[Grant]
    ) -> Grant | None:
        """None while the job must wait for those that hold theirs. `at_once` is None for auto."""
        if at_once and len(held) >= at_once:
            return None
        threads = self._threads(config, alone, at_once)
        # NumPy reads it too. A job that names its threads must have the bits that it has alone.
        is_named = config.threads or config.exact or "OMP_NUM_THREADS" in os.environ
        environment = {} if is_named else {"OMP_NUM_THREADS": str(threads)}
        if not alone.gpus:
            grant = Grant([], alone.ranks_a_node, threads, environment)
            busy = sum(other.cores for other in held if not other.gpus)
            return grant if at_once or not busy or busy + grant.cores <= self.cores else None
        free = [gpu for gpu in self.gpus if not any(gpu in other.gpus for other in held)]
        if isinstance(config.devices, list):
            gpus = [gpu for gpu in alone.gpus if gpu in free]
        else:
            gpus = free[: len(alone.gpus)]
            environment[_visible_variable()] = ",".join(map(_name_of, gpus))
        if len(gpus) < len(alone.gpus):
            return None
        return Grant(gpus, alone.ranks_a_node, threads, environment)

    def _threads(self, config: Config, alone: Placement, at_once: int | None) -> int:
        """They change the bits, so they never follow from which other jobs there are."""
        if config.threads or config.exact:
            return config.threads or 1
        if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            return max(1, int(asked))
        if alone.gpus:
            return max(1, self.physical_cores // len(self.gpus))
        return max(1, self.physical_cores // (at_once * alone.ranks_a_node)) if at_once else 1


def _visible_variable() -> str:
    """ROCm obeys CUDA's, unless its own is set."""
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def _name_of(gpu: int) -> str:
    visible = os.environ.get(_visible_variable())
    return str(gpu) if visible is None else visible.split(",")[gpu].strip()
