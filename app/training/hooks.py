"""A task's hooks around steps, epochs and the whole training. They run alike on every rank."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch

from app.core.distributed.base import Runtime
from app.core.optional_methods import (
    GRADIENT_HOOKS,
    LAST_WEIGHTS_HOOK,
    LATE_EPOCH_HOOK,
    TRAINING_HOOKS,
    optional_method,
    signature_of,
)
from app.core.seeding import derive, seed_all
from app.runs.logs import loggable, only_numbers
from app.training.model.task_module import TaskModule
from app.training.progress import Progress


class Hooks:
    """Calls the task's training hooks, and collects the metrics that they return."""

    def __init__(self, module: TaskModule, runtime: Runtime, seed: int) -> None:
        self._module, self._runtime, self._seed = module, runtime, seed
        names = (*TRAINING_HOOKS, *GRADIENT_HOOKS, LATE_EPOCH_HOOK, LAST_WEIGHTS_HOOK)
        found = {name: optional_method(module.task, name) for name in names}
        self._methods = {name: method for name, method in found.items() if method}
        # A hook whose first parameter starts with `_` does not use the model, so FSDP need not
        # gather the weights for it.
        self._without_model = {
            name
            for name, method in self._methods.items()
            if next(iter(signature_of(method))).startswith("_")
        }
        # The step whose `before_step` has run. A step is retried after it has run out of memory or
        # met a bad sample, and that hook must not run twice.
        self._begun_step: int | None = None
        self._metrics: dict[str, float] = {}

    def has(self, name: str) -> bool:
        return name in self._methods

    def before_step(self, progress: Progress) -> None:
        if self._methods and self._begun_step != progress.step:
            if progress.step_in_epoch == 0:
                self.call("before_epoch", progress)
            self.call("before_step", progress)
            self._begun_step = progress.step

    def after_step(self, progress: Progress) -> dict[str, float]:
        """Call `after_step`, and `after_epoch` if it is due. Return this step's hook metrics."""
        self.call("after_step", progress)
        if progress.ends_epoch:
            self.call("after_epoch", progress)
        metrics, self._metrics, self._begun_step = self._metrics, {}, None
        if progress.ends_epoch and self._methods:  # all ranks must agree on whether there are any
            metrics = self._runtime.ranks.broadcast(metrics)
        return metrics

    def after_validated_epoch(self, progress: Progress) -> dict[str, float]:
        """Call that hook with the progress of the epoch's last step, and return its metrics."""
        self.call(LATE_EPOCH_HOOK, progress)
        metrics, self._metrics = self._metrics, {}
        return self._runtime.ranks.broadcast(metrics)

    def call(self, name: str, progress: Progress) -> None:
        """Call the named hook if the task has it: seeded, and without gradients."""
        if not (method := self._methods.get(name)):
            return
        weights = nullcontext() if name in self._without_model else self._runtime.whole_weights()
        # An epoch's end gets the same random numbers, whether it comes before or after validation.
        position = "after_epoch" if name == LATE_EPOCH_HOOK else name
        with torch.no_grad(), weights:
            seed_all(derive(self._seed, position, progress.step), self._runtime.device)
            returned = method(self._module.model, progress)
        if isinstance(returned, Mapping) and not name.endswith("_training"):
            self._metrics |= only_numbers(loggable(returned, f"the task's {name}"))

    def state_dict(self) -> int | None:
        return self._begun_step

    def load_state_dict(self, state: int | None) -> None:
        self._begun_step = state
