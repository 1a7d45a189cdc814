"""Short names for swept keys and their values. What differs in full still differs when short."""

import os
import re
from typing import Any

from app.reports.keys import text

_LONGEST = 24


def short_keys(keys: list[str]) -> list[str]:
    """The shortest ending of each that no other key has: `lr`, or `train.size` and `val.size`."""

    def shortest(key: str) -> str:
        parts = key.split(".")
        endings = [".".join(parts[start:]) for start in reversed(range(len(parts)))]
        for ending in endings:
            is_shared = any(f".{other}".endswith(f".{ending}") for other in keys if other != key)
            if not is_shared and ending not in ("_target_", "name"):  # which say nothing alone
                return ending
        return key

    return [shortest(key) for key in keys]


def short_values(values: list[Any]) -> list[str]:
    """For the distinct values of one key."""
    full = [text(value) for value in values]
    for digits in (3, 5):
        rounded = [_rounded(value, digits) for value in values]
        if len(set(rounded)) == len(full):
            full = rounded
            break
    if all(len(each) <= _LONGEST for each in full):
        return full
    # Long values are mostly paths and class names, which begin alike.
    shared = len(re.sub(r"[^/.]*\Z", "", os.path.commonprefix(full)))  # noqa: RUF071
    short = [_cut("…" * (shared > 0) + each[shared:]) for each in full]
    is_distinct = len(set(short)) == len(short)
    return short if is_distinct else [f"{each} #{number}" for number, each in enumerate(short, 1)]


def _rounded(value: Any, digits: int) -> str:
    """A sweeper that samples gives sixteen digits."""
    is_long = isinstance(value, float) and len(text(value)) > 10
    return f"{value:.{digits}g}" if is_long else text(value)


def _cut(value: str) -> str:
    half = _LONGEST // 2
    return value if len(value) <= _LONGEST else f"{value[:half]}…{value[1 - half :]}"
