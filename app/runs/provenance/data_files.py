"""Finds and fingerprints the files that datasets read, to see changes without building them."""

import functools
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from app.runs.provenance.origin import DataOrigin, differing
from app.runs.provenance.stored_code import is_library_path

# A fingerprint reads three pieces of this size from a file.
_PIECE_BYTES = 2**17
_SHARD_PIECE_BYTES = 2**9  # smaller, since there may be thousands of shards

_MOST_FILES = 50
_NOT_DATA = (".py", ".pyc", ".lock")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")

_listeners: list[dict[str, bool]] = []


@contextmanager
def noting_opened_files() -> Iterator[dict[str, bool]]:
    """Yield a dict that fills with the first data files that Python opens within the block.

    It maps each path to whether the file was opened for reading only.
    """
    _install_audit_hook()
    _listeners.append({})
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@functools.cache  # runs only once, since an audit hook cannot be removed
def _install_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Note the file of an "open" audit event for the innermost `noting_opened_files` block."""
    if not (_listeners and event == "open") or isinstance(arguments[0], int):
        return
    opened = _listeners[-1]
    only_reads = arguments[2] & os.O_ACCMODE == os.O_RDONLY
    if only_reads and len(opened) >= _MOST_FILES:
        return
    path = str(Path(os.fsdecode(arguments[0])).absolute())
    is_data = not (path.endswith(_NOT_DATA) or path.startswith(_SYSTEM_FOLDERS))
    if path in opened or (is_data and len(opened) < _MOST_FILES and not is_library_path(path)):
        opened[path] = opened.get(path, True) and only_reads


def edited_files(then: DataOrigin) -> list[str]:
    """Return the names of the recorded files that exist on this machine and have changed."""
    paths = differing(then.files, fingerprints_of(then.files))
    paths += differing(then.shards, fingerprints_of(then.shards, _SHARD_PIECE_BYTES))
    return [Path(path).name for path in paths]


def fingerprints_of(paths: Iterable[str], piece: int = _PIECE_BYTES) -> dict[str, str]:
    """Return a fingerprint for each of the paths that is a readable file."""
    found = {}
    for path in paths:
        with suppress(OSError, ValueError):
            if Path(path).is_file():
                status = Path(path).stat()
                found[path] = _fingerprint(path, status.st_size, status.st_ctime_ns, piece)
    return found


def shard_fingerprints_of(paths: Iterable[str]) -> tuple[dict[str, str], dict[str, int]]:
    """Return the fingerprints of shards, and their modification times.

    The times are kept because a fingerprint reads so little of a shard.
    """
    found = fingerprints_of(dict.fromkeys(paths), _SHARD_PIECE_BYTES)
    return found, {path: Path(path).stat().st_mtime_ns for path in found}


@functools.lru_cache(maxsize=1000)  # the jobs of a sweep read the same files
def _fingerprint(path: str, size: int, changed_at: int, piece: int) -> str:
    """Return the file's size with a checksum of its start, middle and end.

    `changed_at` only invalidates the cache. It is no part of the fingerprint, since merely copying
    the file would change it.
    """
    checksum = 0
    with Path(path).open("rb", buffering=0) as file:
        for start in (0, (size - piece) // 2, size - piece):
            file.seek(max(0, start))
            checksum = zlib.crc32(file.read(piece), checksum)
    return f"{size}:{checksum:08x}"
