"""The interface for watching training, used by logging, timing, callbacks and diagnostics."""

from collections.abc import Callable
from functools import partial
from typing import Any

from app.core.loading.batches import MicroBatch
from app.runs.monitoring.metrics import StepMetrics


class Observer:
    """The base class of all that watches training. Override the methods that you need.

    All but `on_log` are called on every rank. An observer only watches: it changes no state of the
    run, and does not end it. The user's callbacks are the one exception: an error of theirs does.
    """

    # Whether `on_step` reads the step's values. On a GPU, each step then waits for them.
    reads_step_values = False

    def on_start(self, step: int) -> None:
        """Called before the first step, and again each time that the run is continued."""

    def on_phase(self, name: str) -> None:
        """Called when the phase `name` begins, which ends the previous one.

        The phases of a step are data, forward, backward, communication, optimizer and other.
        Between steps come evaluation and checkpoint.
        """

    def before_forward(self, micro_batch: MicroBatch, inputs: Any) -> None:
        """Called before the forward pass of each training micro-batch."""

    def after_last_backward(self) -> None:
        """Called after an update's last backward pass, before the weights change."""

    def before_update(self) -> None:
        """Called when `.grad` holds an update's gradient, before it is clipped."""

    def on_step(self, metrics: StepMetrics) -> None:
        """Called after each step."""

    def on_log(self, step: int, values: dict[str, Any]) -> None:
        """Called on rank 0 with everything that is logged."""

    def on_validation(
        self, step: int, metrics: dict[str, float], is_best: bool, is_last: bool
    ) -> None:
        """Called after each validation, with its metrics and those of the training step."""

    def on_end(self, step: int, metrics: dict[str, float], status: str) -> None:
        """Called once the weights and the result are written."""


_HOOKS = [name for name in vars(Observer) if name.startswith(("on_", "before_", "after_"))]


class Observers(Observer):
    """Passes each call on to several observers, in the order in which they were added."""

    def __init__(self, *observers: Observer) -> None:
        self._observers: list[Observer] = []
        self.add(*observers)

    def add(self, *observers: Observer) -> None:
        """Add observers, and rebind each hook of this object so that it calls them too."""
        self._observers += observers
        self.reads_step_values = any(each.reads_step_values for each in self._observers)
        for hook in _HOOKS:
            # Skip observers that do not override the hook. Even empty calls add up, since a small
            # model's step takes a millisecond.
            methods = [
                getattr(observer, hook)
                for observer in self._observers
                if getattr(type(observer), hook) != getattr(Observer, hook)
            ]
            setattr(self, hook, methods[0] if len(methods) == 1 else partial(_call_all, methods))


def _call_all(methods: list[Callable[..., None]], *arguments: Any) -> None:
    for method in methods:
        method(*arguments)
