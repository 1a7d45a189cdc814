"""A run's speed and memory, read seldom enough to cost nothing."""

import time
from typing import Any

from app.runtime.memory import MemoryGauge
from app.runtime.plain import Runtime
from app.training.recorder import Recorder
from app.training.stopwatch import Stopwatch

_SECONDS_BETWEEN = 5
# Counting shared pages takes longer the more there are, and readings are spaced to match.
_LARGEST_SHARE_OF_TIME = 0.002


class Gauges:
    def __init__(self, runtime: Runtime, stopwatch: Stopwatch, recorder: Recorder) -> None:
        self._ranks, self._stopwatch, self._recorder = runtime.ranks, stopwatch, recorder
        self._memory = MemoryGauge(runtime)
        self._due = 0.0  # after the first step, while its workers are alive
        self._logged_step: int | None = None

    def are_due(self) -> bool:
        return time.monotonic() >= self._due

    def log(self, step: int) -> dict[str, Any]:
        """Every rank must ask. Returns `speed` and `memory` for the result."""
        began = time.thread_time()
        lap, whole = self._slowest(self._stopwatch.lap()), self._slowest(self._stopwatch.speed())
        memory = self._memory.read()
        if step != self._logged_step:
            self._logged_step = step
            values = {f"speed/{name}": value for name, value in lap.items()}
            values |= {f"memory/{name}": value for name, value in memory.items()}
            measured = {name: value for name, value in values.items() if value is not None}
            self._recorder.write(step, measured, repeatable=False)
        pause = max(_SECONDS_BETWEEN, (time.thread_time() - began) / _LARGEST_SHARE_OF_TIME)
        self._due = time.monotonic() + pause
        return {"speed": whole, "memory": memory}

    def _slowest(self, speed: dict[str, float | None]) -> dict[str, float | None]:
        """All ranks wait for the one that waits longest for its data."""
        return max(self._ranks.gather(speed), key=lambda s: s["data_wait_fraction"] or 0)
