"""Telling that a data file has changed, from a few of its bytes."""

import functools
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from app.records.origin import DataOrigin, differing

_PIECE_BYTES = 2**17
_PIECE_BYTES_OF_A_SHARD = 2**9  # of which there may be thousands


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
