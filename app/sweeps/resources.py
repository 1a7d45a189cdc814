"""What a job asks SLURM for, derived from its config."""

import os
import re
from dataclasses import dataclass
from typing import Any

from app.config.checks import ranks_asked
from app.config.schema import Config
from app.core.distributed.allocation import Allocation
from app.errors import Refusal, suggest
from app.launch.devices import ranks_by_default, resolve
from app.sweeps.cluster import Node

_CPUS_TO_CHOOSE_FROM = 4
_MEMORY = ("mem_gb", "mem", "mem_per_cpu", "mem_per_gpu")
# With these a job gets GPUs, or parts of one, and must not ask for more.
_OTHER_WAYS_TO_GPUS = ("gpus", "gpus_per_task", "gpus_per_socket")
_PART_OF_A_GPU = re.compile(r"\b(shard|mps)\b")
_GPU_IN_GRES = re.compile(r"(?:^|(?<=,))(?:gres[:/])?gpu(?::([^,]*))?(?=,|$)")
# sbatch lets these variables override a script.
_VARIABLES = {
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
class Shape:
    """Jobs of one shape share a job array."""

    nodes: int
    tasks_a_node: int  # a task is a rank
    gpus_a_node: int


@dataclass(frozen=True)
class Share:
    """Of a node, for each of its GPUs."""

    gpus_a_node: int = 0
    cpus: int = 0
    megabytes: int = 0


def stated(settings: dict[str, Any]) -> dict[str, Any]:
    """What sbatch will be told, by any of the ways to tell it, under the launcher's names."""
    extra = settings.get("additional_parameters", {})
    said = settings | {key.replace("-", "_"): value for key, value in extra.items()}
    said |= {key: os.environ[name] for key, name in _VARIABLES.items() if name in os.environ}
    return {key: value for key, value in said.items() if value is not None}


def share_of(nodes: list[Node], settings: dict[str, Any]) -> Share:
    """The least over the nodes that have the GPUs asked for, so that a job fits on any."""
    asked = _gpus_named(stated(settings))
    kinds = {kind for kind, _ in asked if kind}
    for kind in kinds - (known := {kind for node in nodes for kind in node.gpus}):
        hint = suggest(kind, known - {""}) if known - {""} else "Check hydra.launcher.partition."
        raise Refusal(f"the partition has no GPUs of type '{kind}'. {hint}")
    shares = [
        (
            sum(count for kind, count in node.gpus.items() if kind in (kinds or node.gpus)),
            # SLURM hands out whole cores.
            node.cpus // total // node.threads_a_core * node.threads_a_core,
            node.megabytes // total,
        )
        for node in nodes
        if (total := sum(node.gpus.values())) and kinds <= node.gpus.keys()
    ]
    return Share(*map(min, zip(*shares, strict=True)))


def shape_of(config: Config, gpus_a_node: int, settings: dict[str, Any]) -> Shape:
    if isinstance(config.devices, list):
        raise Refusal(f"devices={config.devices} names GPUs, which SLURM assigns. Give a count.")
    if config.accelerator == "gpu" and not gpus_a_node:
        raise Refusal(
            "accelerator=gpu, but the partition has no GPUs. Name one that has them with "
            "hydra.launcher.partition=NAME."
        )
    count = _gpu_count(stated(settings), config.nodes)
    gpus_a_node = gpus_a_node if count is None else count
    on_gpus = bool(gpus_a_node) and config.accelerator != "cpu"
    tasks = ranks_asked(config) or ranks_by_default(config, gpus_a_node if on_gpus else 0)
    for key, derived, source in [
        ("nodes", config.nodes, "nodes"),
        ("tasks_per_node", tasks, "devices"),
    ]:
        if settings[key] not in (1, derived):
            raise Refusal(
                f"hydra.launcher.{key}={settings[key]}, but the config needs {derived}. "
                f"Set `{source}` alone, and the launcher follows."
            )
    # What the job itself would refuse should not wait in the queue first.
    resolve(config, tasks if on_gpus else 0, Allocation("SLURM", tasks, config.nodes))
    if settings["gpus_per_task"]:
        raise Refusal(
            f"each of a node's {tasks} ranks must see all {tasks} GPUs. Leave "
            "hydra.launcher.gpus_per_task and gpus_per_node unset, and they follow `devices`."
        )
    if on_gpus and (count or tasks) < tasks:
        raise Refusal(
            f"each of a node's {tasks} ranks needs a GPU, and hydra.launcher asks for {count}. "
            "Leave the count out of its gres and gpus_per_node, and it follows `devices`."
        )
    # mode=verify starts ranks of its own.
    gpus = (count or tasks) if on_gpus else 0
    return Shape(config.nodes, 1 if config.mode == "verify" else tasks, gpus)


def request(
    shape: Shape, configs: list[Config], settings: dict[str, Any], share: Share | None = None
) -> dict[str, Any]:
    """The launcher's settings, with what the user left open filled in."""
    said = stated(settings)
    derived: dict[str, Any] = {"nodes": shape.nodes, "tasks_per_node": shape.tasks_a_node}
    has_whole_gpus = shape.gpus_a_node and not _PART_OF_A_GPU.search(said.get("gres", ""))
    share = share if share and has_whole_gpus else Share()
    if has_whole_gpus:
        derived |= _gpus_once(shape.gpus_a_node, said)
    if "cpus_per_task" in said:
        derived["cpus_per_task"] = settings["cpus_per_task"] or said["cpus_per_task"]
    elif "cpus_per_gpu" not in said:
        needed = max((c.threads or 1) + _worker_cpus(c) for c in configs)
        derived["cpus_per_task"] = max(needed, _fair_cpus(shape, share, said))
    # A node whose memory SLURM was never told has 1 MB.
    if share.megabytes > 1 and not said.keys() & _MEMORY:
        derived["mem_gb"] = share.megabytes * shape.gpus_a_node / 1024
    # A warning that comes before the job has started to train would requeue it for ever.
    derived["signal_delay_s"] = min(settings["signal_delay_s"], settings["timeout_min"] * 60 // 3)
    # submitit would write both spellings of a key into the script.
    derived["additional_parameters"] = {
        key: value
        for key, value in settings.get("additional_parameters", {}).items()
        if key.replace("-", "_") not in derived.keys() & {"gres", "gpus_per_node", "cpus_per_task"}
    }
    return settings | derived


def _gpus_named(said: dict[str, Any]) -> list[tuple[str, int | None]]:
    """Each type and count of GPUs that the user asks for on a node. Either may be left out."""

    def parsed(texts: list[str]) -> list[tuple[str, int | None]]:
        parts = [(text, *text.rpartition(":")) for text in texts]
        return [(kind, int(n)) if n.isdecimal() else (text, None) for text, kind, _, n in parts]

    in_gres = parsed(_GPU_IN_GRES.findall(said.get("gres", "")))
    apart = parsed(str(said["gpus_per_node"]).split(",") if said.get("gpus_per_node") else [])
    if not (in_gres and apart):
        return in_gres or apart
    kinds = {kind for kind, _ in in_gres + apart if kind}
    counts = {count for _, count in in_gres + apart if count is not None}
    if len(kinds) > 1 or len(counts) > 1 or len(in_gres + apart) > 2:
        raise Refusal(
            f"hydra.launcher asks for GPUs in two ways: gres={said['gres']} and "
            f"gpus_per_node={said['gpus_per_node']}. Keep one."
        )
    return [(min(kinds, default=""), min(counts, default=None))]


def _gpu_count(said: dict[str, Any], nodes: int) -> int | None:
    """On a node, if the user has given one."""
    if counts := [count for _, count in _gpus_named(said)]:
        return None if counts == [None] else sum(1 if n is None else n for n in counts)
    if "gpus" in said:
        return int(str(said["gpus"]).rpartition(":")[2]) // nodes
    return 1 if _PART_OF_A_GPU.search(said.get("gres", "")) else None


def _gpus_once(count: int, said: dict[str, Any]) -> dict[str, Any]:
    named, gres = _gpus_named(said), said.get("gres", "")
    if len(named) > 1 or said.keys() & _OTHER_WAYS_TO_GPUS:
        return {}
    gpus = f"{named[0][0]}:{count}" if named and named[0][0] else count
    if _GPU_IN_GRES.search(gres):
        return {"gres": _GPU_IN_GRES.sub(f"gpu:{gpus}", gres), "gpus_per_node": None}
    return {"gpus_per_node": gpus}


def _fair_cpus(shape: Shape, share: Share, said: dict[str, Any]) -> int:
    cpus = share.cpus * shape.gpus_a_node
    if size := re.fullmatch(r"(\d+)([KMGT]?)B?", str(said.get("mem_per_cpu")).upper()):
        # Each CPU then brings memory with it, and the node may not have that much.
        megabytes = int(size[1]) * 1024.0 ** ("KMGT".index(size[2] or "M") - 1)
        cpus = min(cpus, int(share.megabytes * shape.gpus_a_node / max(megabytes, 1)))
    return cpus // shape.tasks_a_node


def _worker_cpus(config: Config) -> int:
    is_measured = config.dataloader.num_workers == "auto" or config.mode == "tune"
    return max(config.dataloader.workers, _CPUS_TO_CHOOSE_FROM if is_measured else 0)
