"""One of the user's optimizers, with its schedule."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.optimizers import is_fused, is_torch_optimizer
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_all
from app.errors import Refusal
from app.training.model.task_module import TaskModule
from app.training.optim.schedules import FactorSchedule, TorchSchedule
from app.training.optim.state import OwnState, StateByParameter

Closure = Callable[[], Tensor]


class ScheduledOptimizer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        schedule: FactorSchedule | TorchSchedule,
        module: TaskModule,
        runtime: Runtime,
        seed: int,
        name: str | None = None,
        every: int = 1,
        needs_closure: bool = False,
        make: Callable[..., Any] | None = None,
    ) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self.name, self.every, self.needs_closure = name, every, needs_closure
        self._seed, self._runtime = seed, runtime
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        self.parameters = {
            n: p for n, p in module.named_parameters() if p in own and p.requires_grad
        }
        self.is_fused = is_fused(optimizer)
        runtime.check_optimizer(optimizer, needs_closure, make)
        self._own_state = OwnState(optimizer, self.schedule.groups, runtime)
        self._train, self._eval = (optional_method(optimizer, name) for name in ("train", "eval"))
        self.is_schedule_free = bool(self._train and self._eval)
        if self._train and self._eval:
            self._train()

    @property
    def lr(self) -> float | None:
        lr = self.optimizer.param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def step(self, step: int, skip: bool | Tensor) -> None:
        """`skip` may be a flag on the GPU. Only a fused optimizer obeys that without a wait."""
        optimizer: Any = self.optimizer
        if skip is True:
            return
        if isinstance(skip, Tensor) and self.is_fused:
            optimizer.found_inf = skip.float()  # as GradScaler tells it
        self._seed_for(step)
        self._runtime.step_optimizer(optimizer)
        self.schedule.groups.follow_own_lr()

    def step_with_closure(self, step: int, loss: Tensor, recompute: Closure) -> None:
        """`loss` and `.grad` are those of the present weights, which L-BFGS asks for first."""
        known = [lambda: loss] if isinstance(self.optimizer, torch.optim.LBFGS) else []
        answers = itertools.chain(known, itertools.repeat(torch.enable_grad()(recompute)))
        closure: Any = lambda: next(answers)()  # noqa: E731
        frozen = {n: p.clone() for n, p in self.parameters.items() if not p.requires_grad}
        self._seed_for(step)
        self.optimizer.step(closure)
        for name in [n for n, before in frozen.items() if not before.equal(self.parameters[n])]:
            raise Refusal(
                f"{name} is frozen, but {type(self.optimizer).__name__} has moved it along its "
                "history. Freeze it from the first step on, or use another optimizer."
            )
        self.schedule.groups.follow_own_lr()

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """A schedule-free optimizer has other weights for scoring than for training."""
        if not (self._train and self._eval):
            yield
            return
        # Its own way back rounds, so the result would follow how often the run validates.
        held = [parameter.detach().clone() for parameter in self.parameters.values()]
        self._eval()
        try:
            yield
        finally:
            self._train()
            for parameter, value in zip(self.parameters.values(), held, strict=True):
                parameter.detach().copy_(value)

    def stateful_parts(self) -> dict[str, Stateful]:
        """To be loaded in this order."""
        parts: dict[str, Stateful] = {
            "optimizer_own": self._own_state,
            "optimizer": StateByParameter(self._own_state, self.parameters, self._runtime),
            "optimizer_groups": self.schedule.groups,
        }
        if isinstance(self.schedule, TorchSchedule):
            parts["scheduler"] = self.schedule
        prefix = "" if self.name is None else f"optimizers.{self.name}."
        return {prefix + name: part for name, part in parts.items()}

    def _seed_for(self, step: int) -> None:
        if not is_torch_optimizer(
            self.optimizer
        ):  # it may draw random numbers, which all ranks must share
            position = [step] if self.name is None else [step, self.name]
            seed_all(derive(self._seed, "update", *position), self._runtime.device)
