"""Runs whose code or data is no longer what a new run would get."""

import functools
import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path

from app.records.origin import listed
from app.reports.runs import Run

_PIECE_BYTES = 2**17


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


def _changes(run: Run, today: Callable[[str, str], str | None]) -> str:
    if run.origin is None:
        return ""
    origin = run.origin
    # Of a script or notebook, only the definitions were hashed, and the file says nothing of them.
    modules = [name for name in origin.code if name != "__main__.py"]
    files = {
        "code": [(name, origin.paths[name], origin.code[name]) for name in modules],
        "data": [(Path(path).name, path, then) for path, then in origin.data.files.items()],
    }
    reasons = []
    for what, used in files.items():
        if edited := [name for name, path, then in used if today(what, path) not in (None, then)]:
            reasons.append(f"the {what} has changed since ({listed(edited)})")
        elif getattr(run, what)[1:]:
            reasons.append(f"the {what} changed during training")
    return " and ".join(reasons)


def _today(what: str, path: str) -> str | None:
    """A file's entry as origin.json would now have it. None if this machine lacks the file."""
    file = Path(path)
    try:
        if not file.is_file():
            return None
        return hashlib.sha256(file.read_bytes()).hexdigest() if what == "code" else _sampled(file)
    except OSError:
        return None


def _sampled(file: Path) -> str:
    """Must agree with app/runtime/data_files.py, which this layer may not import."""
    size, checksum = file.stat().st_size, 0
    with file.open("rb") as content:
        for start in (0, (size - _PIECE_BYTES) // 2, size - _PIECE_BYTES):
            content.seek(max(0, start))
            checksum = zlib.crc32(content.read(_PIECE_BYTES), checksum)
    return f"{size}:{checksum:08x}"
