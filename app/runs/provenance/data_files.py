"""The files that a run's data reads, so that a change can be seen without building it again."""

import functools
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from app.runs.provenance.origin import DataOrigin, differing
from app.runs.provenance.stored_code import is_of_a_library

_PIECE_BYTES = 2**17
_PIECE_BYTES_OF_A_SHARD = 2**9  # of which there may be thousands

_MOST_FILES = 50
_NOT_DATA = (".py", ".pyc", ".lock")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")

_listeners: list[dict[str, bool]] = []


@contextmanager
def noting_opened_files() -> Iterator[dict[str, bool]]:
    """The first files that Python opens within, each with whether it was only read."""
    _listen()
    _listeners.append({})
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@functools.cache  # since a hook cannot be removed
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not (_listeners and event == "open") or isinstance(arguments[0], int):
        return
    opened = _listeners[-1]
    only_reads = arguments[2] & os.O_ACCMODE == os.O_RDONLY
    if only_reads and len(opened) >= _MOST_FILES:
        return
    path = str(Path(os.fsdecode(arguments[0])).absolute())
    is_data = not (path.endswith(_NOT_DATA) or path.startswith(_OF_THE_SYSTEM))
    if path in opened or (is_data and len(opened) < _MOST_FILES and not is_of_a_library(path)):
        opened[path] = opened.get(path, True) and only_reads


def edited_files(then: DataOrigin) -> list[str]:
    """The names of those that this machine has, and that are no longer what they were."""
    paths = differing(then.files, fingerprints_of(then.files))
    paths += differing(then.shards, fingerprints_of(then.shards, _PIECE_BYTES_OF_A_SHARD))
    return [Path(path).name for path in paths]


def fingerprints_of(paths: Iterable[str], piece: int = _PIECE_BYTES) -> dict[str, str]:
    """Of those that are files by now."""
    found = {}
    for path in paths:
        with suppress(OSError, ValueError):
            if Path(path).is_file():
                status = Path(path).stat()
                found[path] = _fingerprint(path, status.st_size, status.st_ctime_ns, piece)
    return found


def shard_fingerprints_of(paths: Iterable[str]) -> tuple[dict[str, str], dict[str, int]]:
    """With the times at which they were written, since so little of each is read."""
    found = fingerprints_of(dict.fromkeys(paths), _PIECE_BYTES_OF_A_SHARD)
    return found, {path: Path(path).stat().st_mtime_ns for path in found}


@functools.lru_cache(maxsize=1000)  # the jobs of a sweep read the same files
def _fingerprint(path: str, size: int, changed_at: int, piece: int) -> str:
    """Its size, start, middle and end. Its time would change with a mere copy."""
    checksum = 0
    with Path(path).open("rb", buffering=0) as file:
        for start in (0, (size - piece) // 2, size - piece):
            file.seek(max(0, start))
            checksum = zlib.crc32(file.read(piece), checksum)
    return f"{size}:{checksum:08x}"
