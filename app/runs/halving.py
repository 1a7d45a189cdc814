"""Reads what a report needs from the halving.json of a successive-halving sweep."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HALVING = "halving.json"


class Halving(NamedTuple):
    """The rounds and the outcome of a successive-halving sweep."""

    over: list[str]  # the keys in which the jobs of one setting differ, such as the seed
    rungs: list[str]  # the points in training at which the settings were compared
    winner: str | None  # the overrides of the best setting, once there is one
    winners_jobs: list[str]  # the names of that setting's folders
    dropped_jobs: set[str]  # the names of the folders of those that do not go on


def read_halving(sweep: Path) -> Halving | None:
    """Return the sweep's record of its halving, or None if it is another kind of sweep.

    A damaged file gives None too. Repeating the sweep writes it again.
    """
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((sweep / HALVING).read_bytes())
        best = stored["winner"] or {}
        winner = " ".join(best["overrides"]) if best else None
        jobs = list(best.get("jobs", []))
        rungs = [each["rung"] for each in stored["rounds"]]
        settings = [setting for each in stored["rounds"] for setting in each["settings"]]
        dropped = {job for setting in settings if not setting["goes_on"] for job in setting["jobs"]}
        return Halving(list(stored["over"]), rungs, winner, jobs, dropped)
    return None
