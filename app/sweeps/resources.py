"""What a job asks SLURM for, derived from its config."""

from dataclasses import dataclass
from typing import Any

from app.config.checks import ranks_asked
from app.config.schema import Config
from app.errors import Refusal
from app.runtime.allocation import Allocation
from app.runtime.placement import ranks_by_default, resolve

_CPUS_TO_CHOOSE_FROM = 4


@dataclass(frozen=True)
class Shape:
    """Jobs of one shape share a job array."""

    nodes: int
    tasks_a_node: int  # a task is a rank
    gpus_a_node: int


def shape_of(config: Config, gpus_a_node: int, settings: dict[str, Any]) -> Shape:
    if isinstance(config.devices, list):
        raise Refusal(f"devices={config.devices} names GPUs, which SLURM assigns. Give a count.")
    if config.accelerator == "gpu" and not gpus_a_node:
        raise Refusal(
            "accelerator=gpu, but the partition has no GPUs. Name one that has them with "
            "hydra.launcher.partition=NAME."
        )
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
    if settings["gpus_per_task"] or (settings["gpus_per_node"] or tasks) < tasks:
        raise Refusal(
            f"each of a node's {tasks} ranks must see all {tasks} GPUs. Leave "
            "hydra.launcher.gpus_per_task and gpus_per_node unset, and they follow `devices`."
        )
    # mode=verify starts ranks of its own.
    return Shape(config.nodes, 1 if config.mode == "verify" else tasks, tasks if on_gpus else 0)


def request(shape: Shape, configs: list[Config], settings: dict[str, Any]) -> dict[str, Any]:
    """The launcher's settings, with what the user left open filled in."""
    derived: dict[str, Any] = {"nodes": shape.nodes, "tasks_per_node": shape.tasks_a_node}
    if not (settings["cpus_per_task"] or settings["cpus_per_gpu"]):
        derived["cpus_per_task"] = max((c.threads or 1) + _worker_cpus(c) for c in configs)
    if shape.gpus_a_node and not (settings["gpus_per_node"] or settings["gres"]):
        derived["gpus_per_node"] = shape.gpus_a_node
    # A warning that comes before the job has started to train would requeue it for ever.
    derived["signal_delay_s"] = min(settings["signal_delay_s"], settings["timeout_min"] * 60 // 3)
    return settings | derived


def _worker_cpus(config: Config) -> int:
    is_measured = config.dataloader.num_workers == "auto" or config.mode == "tune"
    return max(config.dataloader.workers, _CPUS_TO_CHOOSE_FROM if is_measured else 0)
