"""Compares the details of one step in two runs, and says what differs first."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from app.diagnostics.step_trace import MISSING
from app.diagnostics.trace import Mark

# The share of a tensor's size by which rounding can change it within one step.
_ROUNDING = {"32-true": 1e-5, "tf32": 1e-2, "16-mixed": 1e-2, "bf16-mixed": 5e-2}
Details = dict[str, Mark]


class Finding(NamedTuple):
    """One thing that differs within the step."""

    what: str
    size: float  # as a share of the thing's own size; infinite if the two are of different kinds
    how: str
    previous: str | None  # the last thing before it that both runs have alike


def explain(a: Details, b: Details, precisions: set[str], other_rounding: str) -> list[str]:
    """Return sentences that name the first difference, and say whether rounding can explain it.

    `other_rounding` names what makes the runs round differently, and is empty if nothing does.
    """
    findings, rounding = list(_findings(a, b)), max(_ROUNDING[each] for each in precisions)
    if not findings:
        return [
            "Nothing differs that both runs have under the same name, so a module or a parameter "
            "has been added, removed or renamed."
        ]
    first = findings[0]
    lines = [f"The first thing that differs is {first.what}, {first.how}."]
    if first.previous:
        lines.append(f"Just before it, {first.previous} is the same.")
    large = next((each for each in findings if each.size > rounding), None)
    if large is first:
        return [*lines, "Rounding cannot explain that."]
    if large:
        return [
            *lines,
            f"That much could be rounding, but {large.what} differs too, {large.how}. Rounding "
            "cannot explain that.",
        ]
    if other_rounding:
        return [*lines, f"Rounding explains the difference: {other_rounding}."]
    return [
        *lines,
        "That is as small as rounding. The runs round alike, so look there for operations in "
        "another order, or for a slightly different constant, such as an epsilon.",
    ]


def _findings(a: Details, b: Details) -> Iterator[Finding]:
    previous, has_other_gradient = None, False
    shared = [what for what in a if what in b and a[what].cut == b[what].cut]
    gradients = [a[what] for what in shared if what.startswith("the gradient")]
    # A gradient that should be zero is all rounding, so each counts against the whole.
    whole = math.hypot(
        *(float(np.linalg.norm(m.values)) for m in gradients if m.values is not None)
    )
    for what in shared:
        one, other = a[what], b[what]
        if one.digest == other.digest:
            previous = None if what.endswith("before the step") else what
        elif what.startswith("the update") and has_other_gradient:
            continue  # Adam turns the rounding of a gradient near 0 into a whole update
        else:
            is_gradient = what.startswith("the gradient")
            has_other_gradient |= is_gradient
            yield Finding(what, *_size_of(one, other, whole / 10 if is_gradient else 0), previous)


def _size_of(one: Mark, other: Mark, least_scale: float) -> tuple[float, str]:
    """Return by what share of their size two marks differ, and a phrase that says so."""
    if one.values is None or other.values is None:
        return math.inf, f"which run {'A' if one.digest == MISSING.digest else 'B'} does not have"
    if one.values.shape != other.values.shape:
        return math.inf, "which has another shape"
    distance = float(np.linalg.norm(one.values - other.values))
    scale = float(max(np.linalg.norm(one.values), np.linalg.norm(other.values)))
    if not math.isfinite(distance):
        return math.inf, "which is not finite in one run"
    if not distance:
        return 0, "in its type, or in its last bits"
    size = distance / max(scale, least_scale)
    if one.values.size == 1:
        return size, f"which is {one.values.item():.9g} in A and {other.values.item():.9g} in B"
    return size, f"by {distance / scale:.2g} of its size"
