"""Building the run's optimizers and schedules, from the config or from the task."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from app.config.building import LEFTOVER_KEYS, build_callable, build_error
from app.config.optimizers import OptimizerEntry, optimizer_entries
from app.config.schema import Config, leaves
from app.core.distributed.base import Runtime
from app.core.gradients.sparse import sparse_tables
from app.core.optional_methods import can_take, optional_method, signature_of
from app.errors import Refusal, in_users_code
from app.training.data.data_loaders import Length
from app.training.model.task_module import TaskModule
from app.training.optim.optimizer import ScheduledOptimizer
from app.training.optim.parameters import Params, assign_parameters
from app.training.optim.schedules import OBJECTIVE, FactorSchedule, SchedulerEntry, TorchSchedule

# The settings by which a user chooses the kernel, with their defaults.
_KERNEL_SETTINGS = {"fused": None, "foreach": None, "differentiable": False}


def build_optimizers(
    config: Config, length: Length, module: TaskModule, runtime: Runtime
) -> Iterator[ScheduledOptimizer]:
    if configure := optional_method(module.task, "configure_optimizers"):
        built = configure(module.model)
        several = built if isinstance(built, list) else [built]
        for number, each in enumerate(several):
            optimizer = _wrap_task_optimizer(each, config, length, module, runtime)
            optimizer.name = f"optimizer{number}" if len(several) > 1 else None
            yield optimizer
        return
    entries = optimizer_entries(config)
    for entry, params in zip(entries, assign_parameters(entries, module), strict=True):
        key = entry.key("optimizer")
        if not entry.optimizer.get("_partial_"):
            raise Refusal(
                f"{key} is given its parameters by the run. Add `_partial_: true` to its config."
            )
        make = build_callable(key, entry.optimizer, "(parameters) -> optimizer")
        optimizer = _build(make, params, _can_fuse(make, module, runtime), key)
        _init_momentum_buffers(optimizer)
        schedule = _build_schedule(entry, optimizer, config, length, runtime)
        yield ScheduledOptimizer(optimizer, schedule, module, runtime, config.seed, entry, make)


def _wrap_task_optimizer(
    built: dict[str, Any], config: Config, length: Length, module: TaskModule, runtime: Runtime
) -> ScheduledOptimizer:
    """Wrap the optimizer and schedulers that the task's `configure_optimizers` has built.

    A new Adam or AdamW is switched to its fused kernel, unless the user has chosen a kernel.
    """
    optimizer, parts = built["optimizer"], [SchedulerEntry(**each) for each in built["schedulers"]]
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.state:
        groups = optimizer.param_groups
        has_chosen = any(
            group[key] != _KERNEL_SETTINGS[key] for group in groups for key in _KERNEL_SETTINGS
        )
        if not has_chosen and _can_fuse(partial(torch.optim.Adam), module, runtime):
            for settings in [optimizer.defaults, *groups]:
                settings["fused"] = True
    follows_length = built.get("follows_length", False)
    schedule = TorchSchedule(
        parts, optimizer, length, runtime.notices, config.model, follows_length
    )
    schedule.is_of_task = True
    return ScheduledOptimizer(optimizer, schedule, module, runtime, config.seed)


def _build(make: Any, params: Params, can_fuse: bool, key: str) -> Any:
    fused = {"fused": True} if can_fuse else {}
    try:
        return make(params, **fused)
    except (TypeError, ValueError) as error:
        if in_users_code(error):
            raise
        given = ", ".join(f"{key}={value!r}" for key, value in make.keywords.items())
        hint = "" if can_take(make, params) else f" {LEFTOVER_KEYS.format(key)}"
        raise Refusal(f"cannot build {key}: {error}. Check {given}.{hint}") from None


def _build_schedule(
    entry: OptimizerEntry, optimizer: Optimizer, config: Config, length: Length, runtime: Runtime
) -> FactorSchedule | TorchSchedule:
    built = build_callable(entry.key("scheduler"), entry.scheduler, "(step, total_steps) -> factor")
    # A function of the step takes two arguments, so one with a single one wants the optimizer.
    if _is_torch_scheduler(built) or (can_take(built, optimizer) and not can_take(built, 0, 1)):
        make = built if isinstance(built, partial) else partial(built)
        parts = [_build_scheduler(make, optimizer, entry, length, config.goal or "min")]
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


def _can_fuse(make: Any, module: nn.Module, runtime: Runtime) -> bool:
    """Tell whether `make` can be given `fused=True`, and the user has chosen no kernel."""
    kinds: list[type] = [torch.optim.Adam, torch.optim.AdamW]
    # The other fused kernels do not take sharded tensors, and Adagrad's is for CPUs.
    others = [p for p in module.parameters() if type(p) is not nn.Parameter]
    if not others or (
        runtime.updates_plain_tensors and any(map(runtime.is_sharded_by_rows, others))
    ):
        on_cpu = all(parameter.is_cpu for parameter in module.parameters())
        kinds += [torch.optim.SGD, torch.optim.Adagrad] if on_cpu else [torch.optim.SGD]
    return (
        make.func in kinds
        and not make.keywords.keys() & _KERNEL_SETTINGS.keys()
        and not make.keywords.get("dampening")
        and all(parameter.is_floating_point() for parameter in module.parameters())
        and not sparse_tables(module)
    )


def _init_momentum_buffers(optimizer: Optimizer) -> None:
    """Zero fused SGD's momentum buffers, which a skipped first step would leave uninitialised."""
    if type(optimizer) is not torch.optim.SGD:
        return
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _is_torch_scheduler(built: object) -> bool:
    """Tell whether `built` makes an `LRScheduler`, rather than being a function of the step.

    It may be a partial of such a class, or of a function that takes `optimizer`, as those of
    transformers do.
    """
    if not isinstance(built, partial):
        return False
    is_class = isinstance(built.func, type) and issubclass(built.func, LRScheduler)
    return is_class or "optimizer" in signature_of(built)


def _build_scheduler(
    make: partial[Any], optimizer: Optimizer, entry: OptimizerEntry, length: Length, goal: str
) -> SchedulerEntry:
    """Build one of torch's schedulers, and check its settings against the run's."""
    key, interval = entry.key("scheduler"), entry.scheduler_interval
    is_class = isinstance(make.func, type) and issubclass(make.func, ReduceLROnPlateau)
    if is_class and "mode" in signature_of(make) and "mode" not in make.keywords:
        make = partial(make, mode=goal)
    count = length.epochs if interval == "epoch" else length.steps
    if count is None and "from_run" in leaves(entry.scheduler):
        raise Refusal(
            f"{key} needs the number of epochs, and the length of data.train is unknown. Give it "
            "a __len__, or use train.scheduler_interval=step."
        )
    try:
        scheduler = _instantiate(make, optimizer, count)
    except Exception as error:
        raise build_error(key, error) from None
    is_plateau = isinstance(scheduler, ReduceLROnPlateau)
    if is_plateau and scheduler.mode != goal:
        raise Refusal(
            f"{key}.mode={scheduler.mode}, but the objective's goal is {goal}. Make them the same."
        )
    if not is_plateau and interval is None:
        raise Refusal(
            f"{key} is one of torch's schedulers, which may advance after each step or each epoch. "
            "Add train.scheduler_interval=step or train.scheduler_interval=epoch."
        )
    return SchedulerEntry(scheduler, interval or "epoch", monitor=OBJECTIVE if is_plateau else None)


def _instantiate(make: partial[Any], optimizer: Optimizer, count: int | None) -> Any:
    """Build a scheduler and any nested in it, with `count` in place of each `from_run`."""

    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(argument, value))
        if _is_torch_scheduler(value):
            return _instantiate(value, optimizer, count)
        return count if isinstance(value, str) and value == "from_run" else value

    arguments = {key: argument(value) for key, value in make.keywords.items()}
    if "optimizer" in signature_of(make):
        return make(optimizer=optimizer, **arguments)
    return make(optimizer, **arguments)
