"""Read a run's logged metrics as curves, thinned so that a thousand runs fit in memory."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from app.runs.logs import read_metrics

MAX_POINTS = 300


@dataclass
class Curve:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))  # NaN where not finite

    def thinned(self, max_points: int) -> "Curve":
        """Return the curve with at most `max_points` points, keeping the first and the last.

        The stride is a power of two, so that runs of different lengths still share their steps.
        """
        if len(self.steps) <= max_points:
            return self
        stride = 2 ** math.ceil(math.log2((len(self.steps) - 1) / (max_points - 1)))
        return Curve(
            self.steps[:-1:stride] + self.steps[-1:], self.values[:-1:stride] + self.values[-1:]
        )


def read_curves(folder: Path) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(Curve)
    for row in read_metrics(folder):
        step = row.pop("step")
        for name, value in row.items():
            if type(value) in (float, int) or value is None:
                curve = curves[name]
                curve.steps.append(step)
                curve.values.append(math.nan if value is None else value)
    return {name: curve.thinned(MAX_POINTS) for name, curve in curves.items()}
