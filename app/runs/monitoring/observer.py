"""The one way to watch training. Logging, timing, callbacks and diagnostics are all observers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from app.runs.monitoring.metrics import StepMetrics


class Observer:
    """Override the methods that you need. All but `on_log` are called on every rank.

    An observer only watches. It changes no state of the run, and does not end it.
    """

    # Whether `on_step` reads the step's values. On a GPU, each step then waits for them.
    reads_step_values = False

    def on_start(self, step: int) -> None:
        """Before the first step of this attempt."""

    def on_phase(self, name: str) -> None:
        """The time from now on goes to `name`.

        A step has data, forward, backward, communication, optimizer and other. Between steps come
        evaluation and checkpoint.
        """

    def before_forward(self, inputs: Any, is_padding: bool) -> None:
        """Before each training pass."""

    def after_last_backward(self) -> None:
        """Of each gradient. The weights are still those that it was computed for."""

    def before_update(self) -> None:
        """`.grad` holds an update's gradient, times GradScaler's scale and not yet clipped."""

    def on_step(self, metrics: StepMetrics) -> None:
        """After each step."""

    def on_log(self, step: int, values: dict[str, Any]) -> None:
        """On rank 0, for all that is logged."""

    def on_validation(
        self, step: int, metrics: dict[str, float], is_best: bool, is_last: bool
    ) -> None:
        """`metrics` are the step's own and the validation's."""

    def on_end(self, step: int, metrics: dict[str, float], status: str) -> None:
        """Once the weights and the result are written."""


_HOOKS = [name for name in vars(Observer) if name.startswith(("on_", "before_", "after_"))]


class Observers(Observer):
    """Passes each call on to several observers, in the order in which they were added."""

    def __init__(self, *observers: Observer) -> None:
        self._observers: list[Observer] = []
        self.add(*observers)

    def add(self, *observers: Observer) -> None:
        self._observers += observers
        self.reads_step_values = any(each.reads_step_values for each in self._observers)
        for hook in _HOOKS:
            # Only to those that override it, since a small model's step takes a millisecond.
            idle = getattr(Observer, hook)
            methods = [getattr(o, hook) for o in self._observers if getattr(type(o), hook) != idle]
            setattr(self, hook, methods[0] if len(methods) == 1 else partial(_call_all, methods))


def _call_all(methods: list[Callable[..., None]], *arguments: Any) -> None:
    for method in methods:
        method(*arguments)
