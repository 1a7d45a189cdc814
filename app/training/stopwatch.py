"""Training speed, without validation, saving, and the first step with its warm-up."""

import time
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


class Stopwatch:
    def __init__(self) -> None:
        self._mark = time.perf_counter()
        self._steps = self._samples = 0
        self._seconds = self._waited = 0.0
        self._lap = (0, 0.0, 0.0)

    def waiting_for(self, items: Iterator[T]) -> Iterator[T]:
        while True:
            began = time.perf_counter()
            try:
                item = next(items)
            except StopIteration:
                return
            self._waited += time.perf_counter() - began
            yield item

    def begin_step(self) -> None:
        if self._steps == 1:
            self._samples, self._seconds, self._waited = self._lap = (0, 0.0, 0.0)

    def end_step(self, samples: int) -> None:
        self._steps += 1
        self._samples += samples
        self.count_time()

    def count_time(self) -> None:
        now = time.perf_counter()
        self._seconds += now - self._mark
        self._mark = now

    def skip_time(self) -> None:
        self._mark = time.perf_counter()

    def speed(self) -> dict[str, float | None]:
        return _speed(self._samples, self._seconds, self._waited)

    def lap(self) -> dict[str, float | None]:
        """The speed since this was last asked."""
        (samples, seconds, waited), self._lap = (
            self._lap,
            (self._samples, self._seconds, self._waited),
        )
        return _speed(self._samples - samples, self._seconds - seconds, self._waited - waited)


def _speed(samples: int, seconds: float, waited: float) -> dict[str, float | None]:
    if not samples:
        return {"samples_per_second": None, "data_wait_fraction": None}
    return {"samples_per_second": samples / seconds, "data_wait_fraction": waited / seconds}
