"""Shorten swept keys and their values for display, keeping different ones distinct."""

import os
import re
from typing import Any

from app.reports.keys import as_text

_MAX_LENGTH = 24


def short_keys(keys: list[str]) -> list[str]:
    """Return the shortest ending of each key that no other key has.

    `optimizer.lr` may become `lr`, while `data.train.size` and `data.val.size` become `train.size`
    and `val.size`.
    """

    def shortest(key: str) -> str:
        parts = key.split(".")
        endings = [".".join(parts[start:]) for start in reversed(range(len(parts)))]
        for ending in endings:
            is_shared = any(f".{other}".endswith(f".{ending}") for other in keys if other != key)
            # `_target_` and `name` say nothing on their own.
            if not is_shared and ending not in ("_target_", "name"):
                return ending
        return key

    return [shortest(key) for key in keys]


def short_values(values: list[Any]) -> list[str]:
    """Return a short label for each of one key's distinct values."""
    full = [as_text(value) for value in values]
    for digits in (3, 5):
        rounded = [_rounded(value, digits) for value in values]
        if len(set(rounded)) == len(full):
            full = rounded
            break
    if all(len(each) <= _MAX_LENGTH for each in full):
        return full
    # Long values are mostly paths and class names, which begin alike.
    shared = len(re.sub(r"[^/.]*\Z", "", os.path.commonprefix(full)))  # noqa: RUF071
    prefix = "…" if shared else ""
    short = [_cut_middle(prefix + each[shared:]) for each in full]
    is_distinct = len(set(short)) == len(short)
    return short if is_distinct else [f"{each} #{number}" for number, each in enumerate(short, 1)]


def _rounded(value: Any, digits: int) -> str:
    """Format a value, rounding a long float such as the sixteen digits that a sampler gives."""
    is_long = isinstance(value, float) and len(as_text(value)) > 10
    return f"{value:.{digits}g}" if is_long else as_text(value)


def _cut_middle(value: str) -> str:
    half = _MAX_LENGTH // 2
    return value if len(value) <= _MAX_LENGTH else f"{value[:half]}…{value[1 - half :]}"
