"""Finds the runs and sweeps beneath a folder, and reads what little `status` needs of them."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import Refusal
from app.runs.folder import read_json

# In a sweep's folder, this file names the SLURM job that will go on once the others have ended.
FOLLOW_UP = "follow_up.json"
_RUN_FILES = {"result.json", "portable.yaml"}
_TAIL_BYTES = 2**15


class Found(NamedTuple):
    """The folder of a sweep with those of its jobs, or the folder of a run with none."""

    path: Path
    jobs: list[Path]


def find(root: Path) -> Iterator[Found]:
    """Yield the run or the sweep at `root`, or else all those beneath it."""
    entries = _entries(root)
    if _RUN_FILES & entries.keys():
        yield Found(root, [])
        return
    folders = [root / name for name, is_folder in sorted(entries.items()) if is_folder]
    inside = [each for folder in folders for each in find(folder)]
    jobs = [each.path for each in inside if not each.jobs]
    is_sweep = any(job.parent == root and (job / "job.json").exists() for job in jobs)
    if jobs and (is_sweep or "multirun.yaml" in entries):
        yield Found(root, jobs)
    else:
        yield from inside


def _entries(folder: Path) -> dict[str, bool]:
    """Return whether each name in a folder is a folder itself. Links are not followed."""
    with suppress(OSError), os.scandir(folder) as entries:
        visible = (entry for entry in entries if not entry.name.startswith("."))
        return {entry.name: entry.is_dir(follow_symlinks=False) for entry in visible}
    return {}


def follow_up_note(sweep: Path) -> dict[str, Any]:
    with suppress(Refusal):
        return read_json(sweep / FOLLOW_UP)
    return {}


def cause_in(error: object) -> str:
    """Return the line of a stored error that names its cause."""
    text = str(error or "").partition("\nhint: ")[0].strip()
    # A traceback names the error in its last line, and samerun's own messages in their first.
    return text.partition("\n")[0] if text.startswith("error: ") else text.rpartition("\n")[2]


def last_lines(path: Path) -> list[str]:
    """Return the lines at the end of a file, or none if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").splitlines()
    return []


def latest_logged(run: Path, name: str) -> tuple[int, float | None]:
    """Return the last step in a run's metrics.jsonl, and the metric's value if it is recent."""
    step = 0
    for line in reversed(last_lines(run / "metrics.jsonl")):
        with suppress(ValueError, KeyError, TypeError):  # the first and the last may be cut
            row = json.loads(line)
            step = step or int(row["step"])
            if name in row:
                return step, row[name]
    return step, None
