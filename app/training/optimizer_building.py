"""The run's optimizers and schedules, from the config or from the task."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from app.config.building import LEFTOVER_KEYS, build_callable
from app.config.optimizers import OptimizerEntry, optimizer_entries
from app.config.optional_methods import optional_method, parameters_of
from app.config.schema import Config, leaves
from app.errors import Refusal, in_users_code
from app.loading.data_loaders import Length
from app.runtime.plain import Runtime
from app.runtime.sparse import sparse_tables
from app.training.optimizer import ScheduledOptimizer
from app.training.optimizer_state import is_torchs
from app.training.parameters import Params, assign_parameters
from app.training.schedules import FactorSchedule, Scheduling, TorchSchedule
from app.training.task_module import TaskModule
from app.training.torch_schedulers import build_scheduler, is_torchs_scheduler

# The settings by which a user chooses the kernel, with their defaults.
_KERNELS = {"fused": None, "foreach": None, "differentiable": False}


def build_optimizers(
    config: Config, length: Length, module: TaskModule, runtime: Runtime
) -> Iterator[ScheduledOptimizer]:
    if configure := optional_method(module.task, "configure_optimizers"):
        yield _of_the_task(configure(module.model), config, length, module, runtime)
        return
    entries = optimizer_entries(config)
    for entry, params in zip(entries, assign_parameters(entries, module), strict=True):
        key = entry.key("optimizer")
        if not entry.optimizer.get("_partial_"):
            raise Refusal(f"the {key} is called with the parameters. Add `_partial_: true`.")
        make = build_callable(key, entry.optimizer, "(parameters) -> optimizer")
        optimizer = _build(make, params, _can_fuse(make, module, runtime), key)
        _start_momentum(optimizer)
        schedule = _build_schedule(entry, optimizer, config, length, runtime)
        needs_closure = _needs_closure(optimizer, make)
        yield ScheduledOptimizer(
            optimizer, schedule, module, runtime, entry.name, entry.every, needs_closure, make
        )


def _of_the_task(
    built: dict[str, Any], config: Config, length: Length, module: TaskModule, runtime: Runtime
) -> ScheduledOptimizer:
    optimizer, parts = built["optimizer"], [Scheduling(**each) for each in built["schedulers"]]
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.state:
        groups = optimizer.param_groups
        has_chosen = any(group[key] != _KERNELS[key] for group in groups for key in _KERNELS)
        if not has_chosen and _can_fuse(partial(torch.optim.Adam), module, runtime):
            for settings in [optimizer.defaults, *groups]:
                settings["fused"] = True
    follows_length = built.get("follows_length", False)
    schedule = TorchSchedule(
        parts, optimizer, length, runtime.notices, config.model, follows_length
    )
    needs_closure = _needs_closure(optimizer, type(optimizer))
    return ScheduledOptimizer(optimizer, schedule, module, runtime, needs_closure=needs_closure)


def _build(make: Any, params: Params, can_fuse: bool, key: str) -> torch.optim.Optimizer:
    fused = {"fused": True} if can_fuse else {}
    try:
        optimizer: torch.optim.Optimizer = make(params, **fused)
    except (TypeError, ValueError) as error:
        if in_users_code(error):
            raise
        given = ", ".join(f"{key}={value!r}" for key, value in make.keywords.items())
        hint = f" {LEFTOVER_KEYS.format(key)}" if "unexpected keyword" in str(error) else ""
        raise Refusal(f"cannot build {key}: {error}. Check {given}.{hint}") from None
    return optimizer


def _build_schedule(
    entry: OptimizerEntry,
    optimizer: torch.optim.Optimizer,
    config: Config,
    length: Length,
    runtime: Runtime,
) -> FactorSchedule | TorchSchedule:
    built = build_callable(entry.key("scheduler"), entry.scheduler, "(step, total_steps) -> factor")
    if is_torchs_scheduler(built):
        parts = [build_scheduler(built, optimizer, entry, length, config.goal or "min")]
        follows_length = "from_run" in leaves(entry.scheduler)
        return TorchSchedule(
            parts, optimizer, length, runtime.notices, entry.scheduler, follows_length
        )
    if entry.scheduler_interval == "epoch":
        runtime.notices.add(
            f"{entry.key('scheduler')} is a function of the step, so it acts at each step; "
            "scheduler_interval is for torch's schedulers"
        )
    return FactorSchedule(built, optimizer, length, runtime.notices)


def _needs_closure(optimizer: torch.optim.Optimizer, make: Any) -> bool:
    closure = parameters_of(optimizer.step).get("closure")
    if closure is None or closure.default is inspect.Parameter.empty or is_torchs(optimizer):
        return closure is not None and closure.default is inspect.Parameter.empty
    # SAM has `closure=None`, and complains in its step. A throwaway one is asked.
    parameter = nn.Parameter(torch.ones(2, 2))
    parameter.grad = torch.ones(2, 2)
    try:
        make([parameter]).step()
    except Exception as error:
        return "closure" in repr(error).lower()
    return False


def _can_fuse(make: Any, module: nn.Module, runtime: Runtime) -> bool:
    kinds: list[type] = [torch.optim.Adam, torch.optim.AdamW]
    # The other fused kernels do not take sharded tensors, and Adagrad's is for CPUs.
    is_plain = all(type(parameter) is nn.Parameter for parameter in module.parameters())
    if is_plain or runtime.is_exactly_sharded:  # which steps on plain rows
        on_cpu = all(parameter.is_cpu for parameter in module.parameters())
        kinds += [torch.optim.SGD, torch.optim.Adagrad] if on_cpu else [torch.optim.SGD]
    return (
        make.func in kinds
        and not make.keywords.keys() & _KERNELS.keys()
        and not make.keywords.get("dampening")
        and all(parameter.is_floating_point() for parameter in module.parameters())
        and not sparse_tables(module)
    )


def _start_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its buffers uninitialised if the first step is skipped."""
    for group in optimizer.param_groups if type(optimizer) is torch.optim.SGD else []:
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
