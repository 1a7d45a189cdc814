"""Weighted means over all passes and ranks, read without making a step wait for the device."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from app.errors import Failure
from app.runtime.ranks import Ranks

# One pass's weight and scalars. A pass of weight 0 leaves none.
Reading = tuple[float, dict[str, Any]]


def weighted_means(readings: list[Reading], ranks: Ranks, split: str) -> dict[str, float]:
    """Every rank must ask, once its readings have reached the host."""
    own = [(weight, {k: float(v) for k, v in scalars.items()}) for weight, scalars in readings]
    terms: dict[str, list[tuple[float, float]]] = {}
    for of_rank in ranks.gather(own):
        for weight, scalars in of_rank:
            for name, value in scalars.items():
                terms.setdefault(name, []).append((weight, value))
    # The readings come in the order of their places, so the layout leaves no mark on the sums.
    return {
        f"{split}/{name}": sum(w * value for w, value in pairs) / sum(w for w, _ in pairs)
        for name, pairs in terms.items()
    }


def require_finite(loss: float, what: str, step: int) -> None:
    if not math.isfinite(loss):
        raise Failure(
            f"error: the {what} is {loss} at step {step}. Try a lower optimizer.lr or "
            "train.clip_norm, or find its source with debug=anomaly."
        )


@dataclass
class StepReadings:
    step: int
    rate: float
    readings: list[Reading]
    copied: torch.cuda.Event | None = None


class Ledger:
    """The steps whose readings have not been taken yet."""

    def __init__(self, device: torch.device, step: int) -> None:
        self._device = device
        self._under_way: deque[StepReadings] = deque()
        self._landed: deque[StepReadings] = deque()
        self._newest_landed = step

    def add(self, entry: StepReadings) -> None:
        if self._device.type == "cuda":
            entry.copied = torch.cuda.Event()
            entry.copied.record()
        self._under_way.append(entry)

    def newest_landed(self, wait: bool = False) -> int:
        """The last step whose readings are on the host. Raises if a loss is not finite."""
        while self._under_way:
            entry = self._under_way[0]
            if entry.copied and not entry.copied.query():
                if not wait:
                    break
                entry.copied.synchronize()
            for _, scalars in entry.readings:
                require_finite(float(scalars["loss"]), "loss", entry.step)
            self._landed.append(self._under_way.popleft())
            self._newest_landed = entry.step
        return self._newest_landed

    def most_behind(self) -> int:
        """How many steps may not have landed, once the one that is under way has been added."""
        return len(self._under_way) + 1 if self._device.type == "cuda" else 0

    def take(self, up_to: int) -> Iterator[StepReadings]:
        while self._landed and self._landed[0].step <= up_to:
            yield self._landed.popleft()
