"""Read a run's logged metrics as curves, thinned so that a thousand runs fit in memory."""

import math
import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.runs.logs import metric_lines, parse_metrics

MIN_POINTS, MAX_POINTS = 25, 300
# This limits all curves of a page together. A point takes about eight bytes.
POINTS_PER_PAGE = 400_000
_OF_NUMBERS = b"0123456789.+-e"


@dataclass
class Curve:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))  # NaN where not finite

    def thinned(self, max_points: int) -> "Curve":
        """Return the curve with at most `max_points` points, keeping the first and the last."""
        return Curve(_thinned(self.steps, max_points), _thinned(self.values, max_points))


def _thinned(items: Any, most: int) -> Any:
    """Keep every so many items and the last, and at most `most` in all.

    The stride is a power of two, so that runs of different lengths still share their steps.
    """
    if len(items) <= most:
        return items
    stride = 2 ** math.ceil(math.log2((len(items) - 1) / (most - 1)))
    return items[:-1:stride] + items[-1:]


def read_curves(folder: Path, max_points: int = MAX_POINTS) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(Curve)
    for row in parse_metrics(_lines_worth_parsing(metric_lines(folder), max_points)):
        step = row.pop("step")
        for name, value in row.items():
            if type(value) in (float, int) or value is None:
                curve = curves[name]
                curve.steps.append(step)
                curve.values.append(math.nan if value is None else value)
    return {name: curve.thinned(max_points) for name, curve in curves.items()}


def _lines_worth_parsing(text: bytes, max_points: int) -> list[bytes]:
    """Thin out the lines of each kind, such as those of training steps, before they are parsed."""
    lines = text.split(b"\n")
    if len(lines) <= max_points:
        return lines
    # Without their numbers, lines with the same names are equal.
    numbers_by_kind: dict[bytes, list[int]] = defaultdict(list)
    for number, kind in enumerate(text.translate(None, _OF_NUMBERS).split(b"\n")):
        numbers_by_kind[kind].append(number)
    kept: list[int] = []
    for numbers in numbers_by_kind.values():
        # Names with digits, such as val/1/loss and val/2/loss, may make one kind out of several.
        has_digits = re.search(rb'\d[^":,]*":', lines[numbers[0]])
        kept += numbers if has_digits else _thinned(numbers, max_points)
    return [lines[number] for number in sorted(kept)]
