"""The start-up line and the progress of a run."""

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
from app.training.session import Session

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_FRAMES = 0.2


def announce(session: Session) -> None:
    ran, batch_size = session.execution(), session.config.dataloader.batch_size
    ranks, size, passes = ran["world_size"], ran["micro_batch_size"], ran["accumulation"]
    devices = f"cuda:{','.join(map(str, ran['gpus']))}" if ran["gpus"] else "cpu"
    relation = "=" if ranks * size * passes == batch_size else "<="
    parts = [
        f"backend {ran['backend']}",
        f"strategy {ran['strategy']}",
        devices + (f" on {ran['nodes']} nodes" if ran["nodes"] > 1 else ""),
        ran["precision"] + (", exact" if session.config.exact else ""),
        f"cudnn {ran['cudnn']}",
        f"batch {batch_size} {relation} {ranks} rank{'s' * (ranks > 1)} × {size} micro-batch "
        f"× {passes} accumulation",
    ]
    terminal.say(" | ".join(parts), "bold")
    for text in session.notices:
        terminal.notice(text)


class Display:
    """A bar on a terminal, and plain lines elsewhere."""

    def __init__(self, step: int, total_steps: int) -> None:
        self._first_step, self._total_steps = step, total_steps
        self._began = time.monotonic()
        self._last_shown = float("-inf")
        status = TextColumn("{task.description}", markup=False)
        self._bar = _bar(MofNCompleteColumn(), status, TimeRemainingColumn())
        self._task = self._bar.add_task("", total=total_steps, completed=step)
        self._is_live = terminal.console.is_interactive
        if self._is_live:
            self._bar.start()

    def advance(self, step: int) -> None:
        if self._is_live and time.monotonic() - self._last_shown >= _SECONDS_BETWEEN_FRAMES:
            self._last_shown = time.monotonic()
            self._bar.update(self._task, completed=step, refresh=True)

    def trained(self, step: int, scalars: dict[str, Any], samples_per_second: float | None) -> None:
        status = f"loss {scalars['train/loss']:.4g}"
        if samples_per_second:
            status += f"  {terminal.speed(samples_per_second)} samples/s"
        now = time.monotonic()
        if self._is_live:
            self._bar.update(self._task, description=status)
        elif now - self._last_shown >= _SECONDS_BETWEEN_LINES:
            self._last_shown = now
            left = (now - self._began) * (self._total_steps - step) / (step - self._first_step)
            terminal.say(f"{self._position(step)}  {status}  {timedelta(seconds=round(left))} left")

    def validated(self, step: int, metrics: dict[str, float], is_best: bool) -> None:
        terminal.say(f"{self._position(step)}  {terminal.figures(metrics)}{'  best' * is_best}")

    def close(self) -> None:
        if self._is_live:
            self._bar.stop()

    def _position(self, step: int) -> str:
        return f"step {step:>{len(str(self._total_steps))}}/{self._total_steps}"


class Countdown:
    """How much of a budget of time the trials have used."""

    def __init__(self, budget: float) -> None:
        self._budget, self._trials, self._last_line = budget, 0, 0.0
        self._bar = _bar(TextColumn("{task.description}"))
        self._task = self._bar.add_task("", total=budget)
        if terminal.console.is_interactive:
            self._bar.start()

    def advance(self, spent: float) -> None:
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
