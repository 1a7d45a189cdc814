"""Shows progress as a bar on an interactive terminal, and as plain lines elsewhere."""

import os
import time
from datetime import timedelta
from typing import Any

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from app import terminal
from app.runs.logs import training_losses
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observer
from app.runs.monitoring.stopwatch import Stopwatch

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_FRAMES = 0.2


class ProgressBar(Observer):
    """Shows the step, loss, speed and time left of training. Only rank 0 has one."""

    def __init__(self, total_steps: int | None, stopwatch: Stopwatch) -> None:
        """Without `total_steps`, as for a script, there are only lines with no time left."""
        self._total_steps, self._stopwatch = total_steps, stopwatch
        self._last_shown = float("-inf")
        status = TextColumn("{task.description}", markup=False)
        self._bar = _bar(MofNCompleteColumn(), status, TimeRemainingColumn())
        self._is_live = terminal.console.is_interactive and total_steps is not None
        # A parallel sweep shows each job's progress as one row of its own display.
        self._is_sweep_row = bool(os.environ.get(terminal.TABLE_ROW_VARIABLE))
        self._status = ""

    def on_start(self, step: int) -> None:
        self._first_step, self._began = step, time.monotonic()
        self._task = self._bar.add_task("", total=self._total_steps, completed=step)
        if self._is_live:
            self._bar.start()

    def on_step(self, metrics: StepMetrics) -> None:
        is_drawn = self._is_live or self._is_sweep_row
        if is_drawn and time.monotonic() - self._last_shown >= _SECONDS_BETWEEN_FRAMES:
            self._last_shown = time.monotonic()
            if self._is_live:
                self._bar.update(self._task, completed=metrics.step, refresh=True)
            else:
                print(f"\r{self._line(metrics.step)}\r", end="", flush=True)

    def on_log(self, step: int, values: dict[str, Any]) -> None:
        losses = {n.removeprefix("train/"): v for n, v in training_losses(values).items()}
        if not losses or not (timing := self._stopwatch.overall()):
            return
        speed, now = terminal.format_speed(timing.samples_per_second), time.monotonic()
        self._status = f"{terminal.format_metrics(losses)}  {speed} samples/s  "
        if self._is_live:
            self._bar.update(self._task, description=self._status.rstrip())
        elif not self._is_sweep_row and now - self._last_shown >= _SECONDS_BETWEEN_LINES:
            self._last_shown = now
            terminal.say(self._line(step))

    def on_validation(
        self, step: int, metrics: dict[str, float], is_best: bool, is_last: bool
    ) -> None:
        if not is_last:  # the closing summary shows the last validation
            scores = terminal.format_metrics(
                {k: v for k, v in metrics.items() if not k.startswith("train")}
            )
            suffix = "  best" if is_best else ""
            terminal.say(f"{self._position(step)}  {scores}{suffix}")

    def close(self) -> None:
        if self._is_live:
            self._bar.stop()

    def _line(self, step: int) -> str:
        if self._total_steps is None:
            return f"{self._position(step)}  {self._status}".rstrip()
        spent = time.monotonic() - self._began
        left = round(spent * (self._total_steps - step) / (step - self._first_step))
        return f"{self._position(step)}  {self._status}{timedelta(seconds=left)} left"

    def _position(self, step: int) -> str:
        if self._total_steps is None:
            return f"step {step}"
        return f"step {step:>{len(str(self._total_steps))}}/{self._total_steps}"


class TrialProgress:
    """Shows how much of their time budget the tuning trials have used."""

    def __init__(self, budget: float) -> None:
        self._budget, self._trials, self._last_line = budget, 0, 0.0
        self._bar = _bar(TextColumn("{task.description}"))
        self._task = self._bar.add_task("", total=budget)
        if terminal.console.is_interactive:
            self._bar.start()

    def advance(self, spent: float) -> None:
        """Count one more trial. `spent` is the seconds that all trials have taken so far."""
        self._trials += 1
        status = f"trial {self._trials}, {spent:.0f} of at most {self._budget:g} s"
        if terminal.console.is_interactive:
            self._bar.update(self._task, completed=spent, description=status, refresh=True)
        elif spent - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = spent
            terminal.say(status)

    def close(self) -> None:
        if terminal.console.is_interactive:
            self._bar.stop()


def _bar(*columns: ProgressColumn) -> Progress:
    return Progress(
        BarColumn(),
        *columns,
        console=terminal.console,
        transient=True,
        # A thread that redraws would write over the prompt of breakpoint().
        auto_refresh=False,
        # Redirecting would take line editing away from breakpoint().
        redirect_stdout=False,
        redirect_stderr=False,
    )
