"""Find stale runs: those whose code or data differs from what a new run would get."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from app.reports.runs import Run
from app.runs.provenance.data_files import edited_files
from app.runs.provenance.origin import join_names


def stale_runs(runs: list[Run], versions: dict[str, int]) -> dict[str, str]:
    """Return the reason why each stale run is stale, by its label.

    `versions` gives each run's version of the code and data, as `assign_versions` numbers them.
    """
    current_sha256 = functools.cache(_current_sha256)  # the jobs of a sweep use the same files
    reasons = {
        run.label: reason for run in runs if (reason := _reason_from_files(run, current_sha256))
    }
    # Files do not tell everything: the samples may differ, or the runs come from another machine.
    others = [run for run in runs if run.label in versions and run.label not in reasons]
    if others:
        newest = versions[max(others, key=lambda run: run.started).label]
        for run in others:
            if versions[run.label] != newest:
                reasons[run.label] = f"made with other code or data than version {newest}"
    return reasons


def _reason_from_files(run: Run, current_sha256: Callable[[str], str | None]) -> str:
    """Say how the run's code or data changed during training or since, or "" if neither did."""
    if run.origin is None:
        return ""
    origin = run.origin
    # The hash of a script or notebook covers only its definitions, so the file's cannot match it.
    modules = [name for name in origin.code if name != "__main__.py"]
    edited_modules = [
        name
        for name in modules
        if current_sha256(origin.paths[name]) not in (None, origin.code[name])
    ]
    edited = {"code": edited_modules, "data": edited_files(origin.data)}
    reasons = []
    for what, names in edited.items():
        if names:
            reasons.append(f"the {what} has changed since ({join_names(names)})")
        elif len(getattr(run, what)) > 1:
            reasons.append(f"the {what} changed during training")
    return " and ".join(reasons)


def _current_sha256(path: str) -> str | None:
    """Hash a module's file as origin.json does. Return None if this machine cannot read it."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None
