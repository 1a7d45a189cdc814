"""One of the user's optimizers, with its schedule."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from app.config.optimizers import OptimizerEntry
from app.core.checkpoint.optimizer_state import optimizer_parts
from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.gradients.sparse import make_gradient_dense
from app.core.optimizers import is_fused, is_torch_optimizer, parameters_of
from app.core.optional_methods import optional_method, signature_of
from app.core.seeding import derive, seed_all
from app.errors import Refusal
from app.training.model.task_module import TaskModule
from app.training.optim.schedules import FactorSchedule, TorchSchedule

_FUSED_IS_DENSE = "the optimizer's fused kernel needs that; give it fused=false to keep it sparse"


class ScheduledOptimizer:
    """Steps one optimizer, and provides its state and its schedule's for checkpoints."""

    def __init__(
        self,
        optimizer: Any,  # it may have more methods than torch's `Optimizer`
        schedule: FactorSchedule | TorchSchedule,
        module: TaskModule,
        runtime: Runtime,
        seed: int,
        entry: OptimizerEntry | None = None,
        make: Callable[..., Any] | None = None,
    ) -> None:
        """Wrap an optimizer that `make` has built from the config's `entry`.

        An optimizer that the task has built itself has neither.
        """
        self.optimizer, self.schedule = optimizer, schedule
        self.name, self.every = (entry.name, entry.every) if entry else (None, 1)
        self.needs_closure = _needs_closure(optimizer, make or type(optimizer))
        self._seed, self._runtime = seed, runtime
        own = set(parameters_of(optimizer))
        self.parameters = {
            n: p for n, p in module.named_parameters() if p in own and p.requires_grad
        }
        self.is_fused = is_fused(optimizer)
        runtime.check_optimizer(optimizer, self.needs_closure, make)
        self._parts = optimizer_parts(optimizer, self.parameters, runtime, schedule.groups)
        self.is_schedule_free = all(optional_method(optimizer, name) for name in ("train", "eval"))
        if self.is_schedule_free:
            self.optimizer.train()

    @property
    def lr(self) -> float | None:
        lr = self.optimizer.param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def step(self, step: int, skip: bool | Tensor) -> None:
        """Step the optimizer, unless `skip` is true.

        `skip` may be a flag on the GPU. Only a fused optimizer can obey that without a sync, so any
        other ignores such a flag and steps.
        """
        if skip is True:
            return
        if self.is_fused:
            for name, parameter in self.parameters.items():
                make_gradient_dense(name, parameter, _FUSED_IS_DENSE, self._runtime.notices)
        if isinstance(skip, Tensor) and self.is_fused:
            # GradScaler sets the same attribute. `step` has no argument for skipping on the GPU.
            self.optimizer.found_inf = skip.float()
        self._seed_for(step)
        self._runtime.step_optimizer(self.optimizer)
        self._keep_adapted_lr()

    def step_with_closure(self, step: int, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        """Step an optimizer that needs a closure. `recompute` computes the loss and gradient anew.

        `loss` and `.grad` must be those of the current weights. L-BFGS asks for these first, so its
        first call of the closure needs no new pass.
        """
        known = [loss] if isinstance(self.optimizer, torch.optim.LBFGS) else []
        closure = torch.enable_grad()(lambda: known.pop() if known else recompute())
        frozen = {n: p.clone() for n, p in self.parameters.items() if not p.requires_grad}
        self._seed_for(step)
        self.optimizer.step(closure)
        moved = [n for n, before in frozen.items() if not before.equal(self.parameters[n])]
        if moved:
            raise Refusal(
                f"{moved[0]} is frozen, but {type(self.optimizer).__name__} has changed it, "
                "using the gradients of earlier steps. Freeze it from the first step on, or use "
                "another optimizer."
            )
        self._keep_adapted_lr()

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Let a schedule-free optimizer swap in its weights for scoring, within the block."""
        # The optimizer's train() restores the weights only up to rounding, so the result would
        # depend on how often the run validates. Restore them from a copy instead.
        held = [parameter.detach().clone() for parameter in self.parameters.values()]
        self.optimizer.eval()
        try:
            yield
        finally:
            self.optimizer.train()
            for parameter, value in zip(self.parameters.values(), held, strict=True):
                parameter.detach().copy_(value)

    def stateful_parts(self) -> dict[str, Stateful]:
        """Return the parts that a checkpoint holds, in the order in which they must be loaded."""
        parts = dict(self._parts)
        if isinstance(self.schedule, TorchSchedule):
            parts["scheduler"] = self.schedule
        prefix = "" if self.name is None else f"optimizers.{self.name}."
        return {prefix + name: part for name, part in parts.items()}

    def _keep_adapted_lr(self) -> None:
        if isinstance(self.schedule, FactorSchedule):
            self.schedule.groups.keep_adapted_lr()

    def _seed_for(self, step: int) -> None:
        # An optimizer from outside torch may draw random numbers, which all ranks must share.
        if not is_torch_optimizer(self.optimizer):
            position = [step] if self.name is None else [step, self.name]
            seed_all(derive(self._seed, "update", *position), self._runtime.device)


def _needs_closure(optimizer: torch.optim.Optimizer, make: Any) -> bool:
    """Tell whether the optimizer's `step` must be given a closure."""
    closure = signature_of(optimizer.step).get("closure")
    if closure is None:
        return False
    if closure.default is inspect.Parameter.empty:
        return True
    if is_torch_optimizer(optimizer):
        return False
    # Some, such as SAM, have `closure=None` and yet raise without one. An error that a closure does
    # not change has another cause, such as the trial's small parameter.
    error = _error_of_trial_step(make, with_closure=False)
    return error is not None and error != _error_of_trial_step(make, with_closure=True)


def _error_of_trial_step(make: Any, with_closure: bool) -> tuple[type, list[int]] | None:
    """Step a throwaway optimizer. If that raises, return the error's class and its line numbers."""
    parameter = nn.Parameter(torch.ones(2, 2))

    def closure() -> Tensor:
        parameter.grad = 2 * parameter.detach()
        return parameter.detach().square().sum()

    closure()
    arguments = [closure] if with_closure else []
    try:
        make([parameter]).step(*arguments)
    except Exception as error:
        return type(error), [line for _, line in traceback.walk_tb(error.__traceback__)]
    return None
