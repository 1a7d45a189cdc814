"""Work out from a job's config which nodes, GPUs, CPUs and memory to ask SLURM for."""

import os
import re
from dataclasses import dataclass
from typing import Any

from app.config.checks import requested_ranks
from app.config.schema import Config
from app.core.distributed.allocation import Allocation
from app.errors import Refusal, suggest
from app.launch.devices import ranks_by_default, resolve
from app.sweeps.cluster import Node

_CPUS_FOR_TUNED_WORKERS = 4
_MEMORY_OPTIONS = ("mem_gb", "mem", "mem_per_cpu", "mem_per_gpu")
# A job that gets GPUs, or parts of one, in these ways must not ask for more.
_OTHER_GPU_OPTIONS = ("gpus", "gpus_per_task", "gpus_per_socket")
_PART_OF_A_GPU = re.compile(r"\b(shard|mps)\b")
_GPU_IN_GRES = re.compile(r"(?:^|(?<=,))(?:gres[:/])?gpu(?::([^,]*))?(?=,|$)")
# sbatch lets these variables override a script.
_SBATCH_VARIABLES = {
    "partition": "SBATCH_PARTITION",
    "gres": "SBATCH_GRES",
    "gpus": "SBATCH_GPUS",
    "gpus_per_node": "SBATCH_GPUS_PER_NODE",
    "cpus_per_gpu": "SBATCH_CPUS_PER_GPU",
    "mem": "SBATCH_MEM_PER_NODE",
    "mem_per_cpu": "SBATCH_MEM_PER_CPU",
    "mem_per_gpu": "SBATCH_MEM_PER_GPU",
}


@dataclass(frozen=True)
class JobShape:
    """The nodes, tasks and GPUs that a job needs. Jobs of one shape share a job array."""

    nodes: int
    tasks_per_node: int  # a task is a rank
    gpus_per_node: int


@dataclass(frozen=True)
class PerGpuShare:
    """How many GPUs a node has, and how much of its CPUs and memory falls to each GPU."""

    gpus_per_node: int = 0
    cpus: int = 0
    megabytes: int = 0


def sbatch_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the options that sbatch will see, under the names of the launcher's settings.

    They come from the settings, their `additional_parameters`, and SBATCH_* variables.
    """
    extra = settings.get("additional_parameters", {})
    options = settings | {key.replace("-", "_"): value for key, value in extra.items()}
    for key, name in _SBATCH_VARIABLES.items():
        if name in os.environ:
            options[key] = os.environ[name]
    return {key: value for key, value in options.items() if value is not None}


def share_of(nodes: list[Node], settings: dict[str, Any]) -> PerGpuShare:
    """Return the smallest share among the nodes with the requested GPUs, so a job fits on any."""
    asked = _requested_gpus(sbatch_options(settings))
    kinds = {kind for kind, _ in asked if kind}
    known = {kind for node in nodes for kind in node.gpus}
    if unknown := kinds - known:
        kind = min(unknown)
        hint = suggest(kind, known - {""}) if known - {""} else "Check hydra.launcher.partition."
        raise Refusal(f"the partition has no GPUs of type '{kind}'. {hint}")
    shares = []
    for node in nodes:
        total = sum(node.gpus.values())
        if total and kinds <= node.gpus.keys():
            gpus = sum(node.gpus[kind] for kind in kinds) if kinds else total
            # SLURM hands out whole cores.
            cpus = node.cpus // total // node.threads_per_core * node.threads_per_core
            shares.append((gpus, cpus, node.megabytes // total))
    return PerGpuShare(*map(min, zip(*shares, strict=True)))


def shape_of(config: Config, gpus_per_node: int, settings: dict[str, Any]) -> JobShape:
    """Return the shape that a config needs. Refuse launcher settings that contradict it."""
    if isinstance(config.devices, list):
        raise Refusal(f"SLURM chooses the GPUs, so devices={config.devices} must be a count.")
    if config.accelerator == "gpu" and not gpus_per_node:
        raise Refusal(
            "accelerator=gpu, but the partition has no GPUs. Name one that has them with "
            "hydra.launcher.partition=NAME."
        )
    count = _gpu_count(sbatch_options(settings), config.nodes)
    gpus_per_node = gpus_per_node if count is None else count
    on_gpus = bool(gpus_per_node) and config.accelerator != "cpu"
    tasks = requested_ranks(config) or ranks_by_default(config, gpus_per_node if on_gpus else 0)
    for key, derived, source in [
        ("nodes", config.nodes, "nodes"),
        ("tasks_per_node", tasks, "devices"),
    ]:
        if settings[key] not in (1, derived):
            raise Refusal(
                f"hydra.launcher.{key}={settings[key]}, but the config needs {derived}. "
                f"Leave hydra.launcher.{key} out, and set `{source}` instead."
            )
    # If the job would refuse these devices, refuse them now, before it waits in the queue.
    resolve(config, tasks if on_gpus else 0, Allocation("SLURM", tasks, config.nodes))
    if settings["gpus_per_task"]:
        raise Refusal(
            "each rank must see all of its node's GPUs, which hydra.launcher.gpus_per_task "
            "prevents. Leave that key out, and set `devices` instead."
        )
    if on_gpus and (count or tasks) < tasks:
        raise Refusal(
            f"each of a node's {tasks} ranks needs a GPU, but hydra.launcher asks for {count}. "
            "Leave the count out of hydra.launcher.gres and gpus_per_node, and set only `devices`."
        )
    gpus = (count or tasks) if on_gpus else 0
    # mode=verify needs only one task, because it starts its own ranks.
    return JobShape(config.nodes, 1 if config.mode == "verify" else tasks, gpus)


def sbatch_settings(
    shape: JobShape, configs: list[Config], settings: dict[str, Any], share: PerGpuShare
) -> dict[str, Any]:
    """Return the launcher's settings, filling in the resources that the user left unset."""
    options = sbatch_options(settings)
    derived: dict[str, Any] = {"nodes": shape.nodes, "tasks_per_node": shape.tasks_per_node}
    has_whole_gpus = shape.gpus_per_node and not _PART_OF_A_GPU.search(options.get("gres", ""))
    share = share if has_whole_gpus else PerGpuShare()
    if has_whole_gpus:
        derived |= _gpu_options(shape.gpus_per_node, options)
    if "cpus_per_task" in options:
        derived["cpus_per_task"] = settings["cpus_per_task"] or options["cpus_per_task"]
    elif "cpus_per_gpu" not in options:
        needed = max((c.threads or 1) + _worker_cpus(c) for c in configs)
        derived["cpus_per_task"] = max(needed, _fair_cpus(shape, share, options))
    # SLURM reports 1 MB for a node whose memory was never configured.
    if share.megabytes > 1 and not options.keys() & _MEMORY_OPTIONS:
        derived["mem_gb"] = share.megabytes * shape.gpus_per_node / 1024
    # If the time limit's warning came before training starts, the job would requeue for ever.
    derived["signal_delay_s"] = min(settings["signal_delay_s"], settings["timeout_min"] * 60 // 3)
    # submitit would write both spellings of a key into the script.
    derived["additional_parameters"] = {
        key: value
        for key, value in settings.get("additional_parameters", {}).items()
        if key.replace("-", "_") not in derived.keys() & {"gres", "gpus_per_node", "cpus_per_task"}
    }
    return settings | derived


def _requested_gpus(options: dict[str, Any]) -> list[tuple[str, int | None]]:
    """Return each (type, count) of GPUs that the user asks for on a node.

    A type that was left out is "", and a count that was left out is None.
    """
    listed = str(options["gpus_per_node"]).split(",") if options.get("gpus_per_node") else []
    per_node = [_type_and_count(text) for text in listed]
    in_gres = [_type_and_count(text) for text in _GPU_IN_GRES.findall(options.get("gres", ""))]
    if not (in_gres and per_node):
        return in_gres or per_node
    kinds = {kind for kind, _ in in_gres + per_node if kind}
    counts = {count for _, count in in_gres + per_node if count is not None}
    if len(kinds) > 1 or len(counts) > 1 or len(in_gres + per_node) > 2:
        raise Refusal(
            f"hydra.launcher asks for GPUs in two ways: gres={options['gres']} and "
            f"gpus_per_node={options['gpus_per_node']}. Keep one."
        )
    return [(min(kinds, default=""), min(counts, default=None))]


def _type_and_count(gpus: str) -> tuple[str, int | None]:
    kind, _, count = gpus.rpartition(":")
    return (kind, int(count)) if count.isdecimal() else (gpus, None)


def _gpu_count(options: dict[str, Any], nodes: int) -> int | None:
    """Return how many GPUs the user asks for on a node, or None if no count was given."""
    if counts := [count for _, count in _requested_gpus(options)]:
        return None if counts == [None] else sum(1 if n is None else n for n in counts)
    if "gpus" in options:
        return int(str(options["gpus"]).rpartition(":")[2]) // nodes
    return 1 if _PART_OF_A_GPU.search(options.get("gres", "")) else None


def _gpu_options(count: int, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that ask for `count` GPUs on a node, without asking for them twice."""
    requested, gres = _requested_gpus(options), options.get("gres", "")
    if len(requested) > 1 or options.keys() & _OTHER_GPU_OPTIONS:
        return {}
    gpus = f"{requested[0][0]}:{count}" if requested and requested[0][0] else count
    if _GPU_IN_GRES.search(gres):
        return {"gres": _GPU_IN_GRES.sub(f"gpu:{gpus}", gres), "gpus_per_node": None}
    return {"gpus_per_node": gpus}


def _fair_cpus(shape: JobShape, share: PerGpuShare, options: dict[str, Any]) -> int:
    """Return the CPUs for each task, in proportion to the part of the node's GPUs the job takes."""
    cpus = share.cpus * shape.gpus_per_node
    if size := re.fullmatch(r"(\d+)([KMGT]?)B?", str(options.get("mem_per_cpu")).upper()):
        # Each CPU then brings memory with it, and the node may not have that much.
        megabytes = int(size[1]) * 1024.0 ** ("KMGT".index(size[2] or "M") - 1)
        cpus = min(cpus, int(share.megabytes * shape.gpus_per_node / max(megabytes, 1)))
    return cpus // shape.tasks_per_node


def _worker_cpus(config: Config) -> int:
    """Return the CPUs for a rank's loader workers, with room to try more if they are tuned."""
    is_measured = config.dataloader.num_workers == "auto" or config.mode == "tune"
    return max(config.dataloader.workers, _CPUS_FOR_TUNED_WORKERS if is_measured else 0)
