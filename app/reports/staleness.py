"""Runs whose code or data is no longer what a new run would get."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from app.reports.runs import Run
from app.runs.provenance.data_files import edited_files
from app.runs.provenance.origin import listed


def stale_runs(runs: list[Run], versions: dict[str, int]) -> dict[str, str]:
    """The reason for each stale run, by its label."""
    today = functools.cache(_today)  # the jobs of a sweep use the same files
    reasons = {run.label: reason for run in runs if (reason := _changes(run, today))}
    # Files do not tell everything: the samples may differ, or the runs come from another machine.
    others = [run for run in runs if run.label in versions and run.label not in reasons]
    if others:
        newest = versions[max(others, key=lambda run: run.started).label]
        for run in others:
            if versions[run.label] != newest:
                reasons[run.label] = f"made with other code or data than version {newest}"
    return reasons


def _changes(run: Run, today: Callable[[str], str | None]) -> str:
    if run.origin is None:
        return ""
    origin = run.origin
    # Of a script or notebook, only the definitions were hashed, and the file says nothing of them.
    modules = [name for name in origin.code if name != "__main__.py"]
    edited = {
        "code": [n for n in modules if today(origin.paths[n]) not in (None, origin.code[n])],
        "data": edited_files(origin.data),
    }
    reasons = []
    for what, names in edited.items():
        if names:
            reasons.append(f"the {what} has changed since ({listed(names)})")
        elif getattr(run, what)[1:]:
            reasons.append(f"the {what} changed during training")
    return " and ".join(reasons)


def _today(path: str) -> str | None:
    """A module's entry as origin.json would now have it. None if this machine lacks the file."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None
