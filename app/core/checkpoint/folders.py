"""Checkpoints as folders of files: committing, verifying, finding and deleting them.

A checkpoint is filled under a hidden name, and renamed once its manifest lists the checksum of
every file. stored.py knows what the files hold.
"""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from app.core.system.files import write_json
from app.errors import Refusal

FORMAT = 1

_NEWEST_KEPT = 3  # older checkpoints are deleted, unless they hold the marker file
MANIFEST = "manifest.json"
_KEEP_MARKER = "kept"
_STAGING = ".partial"
_CHECKSUM_THREADS = 4
Checksums = Callable[[list[Path]], list[str | None]]


def stage(directory: Path) -> Path:
    """Create an empty staging folder for the next checkpoint's files, and delete earlier ones."""
    discard_staged(directory)
    # Use a new name each time. Over NFS, another node may still resolve an old name to the
    # checkpoint that it was renamed to.
    staging = directory / f"{_STAGING}-{time.time_ns()}"
    staging.mkdir(parents=True)
    return staging


def discard_staged(directory: Path) -> None:
    for staging in directory.glob(f"{_STAGING}-*"):
        shutil.rmtree(staging, ignore_errors=True)


def commit(
    staging: Path, step: int, checksums: dict[str, str], logs: dict[str, int], keep_forever: bool
) -> Path:
    """Write the manifest, rename the staging folder to its step, and delete old checkpoints.

    `logs` holds the size of each log file at this step.
    """
    write_json(
        staging / MANIFEST, {"format": FORMAT, "step": step, "files": checksums, "logs": logs}
    )
    final = staging.with_name(f"step-{step:08d}")
    if keep_forever or (final / _KEEP_MARKER).exists():
        (staging / _KEEP_MARKER).touch()
    if final.exists():
        _discard(final)
    staging.rename(final)
    for old in newest_first(final.parent)[_NEWEST_KEPT:]:
        if not (old / _KEEP_MARKER).exists():
            _discard(old)
    return final


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(paths: list[Path]) -> list[str | None]:
    """Return the checksum of each file, or None for a file that is missing."""
    with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
        return list(pool.map(lambda path: checksum(path) if path.exists() else None, paths))


def manifest(checkpoint: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads((checkpoint / MANIFEST).read_bytes())
    return content


def newest_first(directory: Path) -> list[Path]:
    found = [path for path in directory.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def describe_damage(checkpoint: Path, checksums: Checksums = checksums) -> str | None:
    """Describe what is wrong with a checkpoint, or return None if it is intact."""
    try:
        listed = manifest(checkpoint)
        check_format(listed, checkpoint)
        files = listed["files"]
        found = checksums([checkpoint / name for name in files])
        for (name, expected), actual in zip(files.items(), found, strict=True):
            if actual != expected:
                return f"{name} is {'cut short or altered' if actual else 'missing'}"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, AttributeError):
        return f"{MANIFEST} is unreadable"
    return None


def newest_intact(directory: Path, checksums: Checksums = checksums) -> tuple[Path, list[str]]:
    """Return the newest intact checkpoint, and a notice for each newer one that is damaged."""
    damaged: list[str] = []
    for checkpoint in newest_first(directory):
        if not (fault := describe_damage(checkpoint, checksums)):
            return checkpoint, [f"{text}; falling back to {checkpoint.name}" for text in damaged]
        damaged.append(f"checkpoint {checkpoint.name} is damaged ({fault})")
    raise Refusal(
        f"{directory} holds no good checkpoint{''.join(f'; {text}' for text in damaged)}. "
        "Nothing was deleted. Restore a checkpoint from a copy, or start a run with a new name."
    )


def rewind(checkpoint: Path | None, in_place: bool) -> dict[str, int]:
    """Set later checkpoints aside, and return the sizes that the logs had at this one.

    It does nothing unless the run continues `in_place`, in the folder that holds the checkpoint.
    """
    if not (checkpoint and in_place):
        return {}
    # The later ones are damaged, and under their own names they would displace good ones.
    found = newest_first(checkpoint.parent)
    for damaged in found[: found.index(checkpoint)]:
        damaged.rename(damaged.with_name(f"{damaged.name}.damaged-{time.time_ns()}"))
    sizes: dict[str, int] = manifest(checkpoint)["logs"]
    return sizes


def _discard(checkpoint: Path) -> None:
    # Rename it first, so that a kill leaves nothing half-deleted under a checkpoint's name.
    trash = checkpoint.with_name(".trash")
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(trash))


def check_format(stored: dict[str, Any], path: Path) -> None:
    if stored.get("format", FORMAT) != FORMAT:
        raise Refusal(
            f"{path} has format {stored['format']}, and this samerun reads format {FORMAT}. "
            "Upgrade samerun."
        )
