"""A run's speed and memory, read seldom enough to cost nothing."""

import time
from typing import Any

from app.monitoring.stopwatch import Stopwatch, Timing
from app.runtime.memory import MemoryGauge
from app.runtime.plain import Runtime

_SECONDS_BETWEEN = 5
# Counting shared pages takes longer the more there are, and readings are spaced to match.
_LARGEST_SHARE_OF_TIME = 0.002


class Gauges:
    def __init__(self, runtime: Runtime, stopwatch: Stopwatch) -> None:
        self._ranks, self._stopwatch, self._memory = runtime.ranks, stopwatch, MemoryGauge(runtime)
        self._last_reading = stopwatch.mark()
        # A step and not a time, so that all ranks agree. At first, while the workers are alive.
        self.next_step = 0

    def read(self, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Every rank must ask. Returns values for the logs, and fields for result.json."""
        began = time.thread_time()
        recent = self._slowest(self._stopwatch.since(self._last_reading))
        overall, memory = self._slowest(self._stopwatch.overall()), self._memory.read()
        self._last_reading = self._stopwatch.mark()
        if recent:
            pause = max(_SECONDS_BETWEEN, (time.thread_time() - began) / _LARGEST_SHARE_OF_TIME)
            self.next_step = self._ranks.broadcast(step + round(pause / recent.step_seconds))
        values = {f"speed/{name}": value for name, value in _speed(recent).items()}
        values |= {f"memory/{name}": value for name, value in memory.items()}
        measured = {name: value for name, value in values.items() if value is not None}
        return measured, {"speed": _speed(overall), "memory": memory}

    def _slowest(self, own: Timing | None) -> Timing | None:
        """All ranks wait for the one that waits longest for its data."""
        ranks, millionths = self._ranks, round(1e6 * own.wait_fraction) if own else 0
        (longest,) = ranks.all_reduce_max([millionths * ranks.size + ranks.rank])
        return ranks.broadcast(own, source=longest % ranks.size)


def _speed(timing: Timing | None) -> dict[str, float | None]:
    return {
        "samples_per_second": timing.samples_per_second if timing else None,
        "data_wait_fraction": timing.wait_fraction if timing else None,
    }
