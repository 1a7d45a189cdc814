"""What a halving sweep has left in its folder, as far as a report tells of it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HALVING = "halving.json"


class Halving(NamedTuple):
    over: list[str]  # the keys within a setting
    rungs: list[str]
    winner: str | None


def read_halving(sweep: Path) -> Halving | None:
    """None for any other sweep, and if the file is damaged, which a repeat mends."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((sweep / HALVING).read_bytes())
        winner = stored["winner"] and " ".join(stored["winner"]["overrides"])
        return Halving(list(stored["over"]), [each["rung"] for each in stored["rounds"]], winner)
    return None
