"""Times the phases of a step. Training, `auto` sizes, tune and profile all measure with this."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observer

PHASES = ("data", "forward", "backward", "communication", "optimizer")
Totals = dict[str, float]  # the seconds of each phase, and "busy", "steps" and "samples"


@dataclass(frozen=True)
class Timing:
    """The speed and the phase times of an average step, without evaluation and checkpoints."""

    samples_per_second: float
    step_seconds: float
    wait_seconds: float  # spent waiting for data
    busy_seconds: float  # the part of that wait in which this thread itself used the CPU
    phase_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def wait_fraction(self) -> float:
        return self.wait_seconds / self.step_seconds


class Stopwatch(Observer):
    """Adds up the time spent in each phase, and counts steps and samples."""

    def __init__(self) -> None:
        self._totals: Totals = defaultdict(float)
        self._after_first_step: Totals = {}
        self._phase, self._since, self._cpu_since = "setup", time.perf_counter(), 0.0

    def on_phase(self, name: str) -> None:
        now = time.perf_counter()
        self._totals[self._phase] += now - self._since
        if self._phase == "data":
            self._totals["busy"] += time.thread_time() - self._cpu_since
        if name == "data":
            self._cpu_since = time.thread_time()
        self._phase, self._since = name, now

    def on_step(self, metrics: StepMetrics) -> None:
        self.count_step(metrics.samples)

    def count_step(self, samples: int) -> None:
        self._totals["steps"] += 1
        self._totals["samples"] += samples
        if self._totals["steps"] == 1:
            self._after_first_step = self.mark()

    def mark(self) -> Totals:
        """Return the totals at this moment, to be passed to `since` later."""
        self.on_phase(self._phase)
        return self._totals.copy()

    def since(self, mark: Totals) -> Timing | None:
        """Return the timing of the steps since `mark`, or None if no step has ended since."""
        taken = defaultdict(float, {k: total - mark.get(k, 0) for k, total in self.mark().items()})
        if not (steps := taken["steps"]):
            return None
        phases = {name: taken[name] / steps for name in PHASES}
        step_seconds = sum(phases.values()) + taken["other"] / steps
        speed = taken["samples"] / steps / step_seconds
        return Timing(speed, step_seconds, phases["data"], taken["busy"] / steps, phases)

    def overall(self) -> Timing | None:
        """Return the timing without the first step and its warm-up, unless it is the only step."""
        return self.since(self._after_first_step) or self.since({})
