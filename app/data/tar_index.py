"""Index where each sample lies in a tar file. That reads every header, so the index is cached."""

import hashlib
import json
import os
import re
import tarfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from app import terminal
from app.data.finding_files import unreadable
from app.data.shards import SHARD_BYTES
from app.errors import Refusal

_INDEX_VERSION = 2  # raise it whenever the same tar would get another index
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_MAX_EXTENSIONS = 64
_SECONDS_BEFORE_NOTICE = 5
Spans = dict[str, tuple[int, int]]  # the offset and size of a sample's files, by extension


class TarIndex:
    """The index of one tar file, kept as two files in the user's cache folder.

    Their name changes whenever the tar does.
    """

    def __init__(self, tar: str) -> None:
        self._tar, status = tar, Path(tar).stat()
        # A tar that is made again may have the same size, and be given the same mtime.
        times = status.st_mtime_ns, status.st_ctime_ns
        version = repr([_INDEX_VERSION, str(Path(tar).resolve()), status.st_size, *times])
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        stem = cache / "samerun/tar" / hashlib.sha256(version.encode()).hexdigest()[:32]
        self._summary, self._rows, self._lock = (
            stem.with_suffix(suffix) for suffix in (".json", ".npy", ".lock")
        )

    def summary(self) -> dict[str, Any]:
        """Return the tar's `extensions` and its `shards`.

        Each shard is a list of its number of samples, and the byte offsets of its start and end.
        """
        summary: dict[str, Any] = json.loads(self._summary.read_bytes())
        return summary

    def rows(self) -> NDArray[Any]:
        """Return a row for each sample: its key, and an (offset, size) for each extension.

        The offset is -1 if the sample has no file with that extension.
        """
        self.make(waits=True)  # someone may have emptied the cache
        return np.asarray(np.load(self._rows, mmap_mode="r"))

    def make(self, waits: bool) -> None:
        """Write the index if it is missing. `waits` says whether to wait for another writer."""
        if self._is_made():
            return
        try:
            self._lock.parent.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout), FileLock(self._lock, timeout=-1 if waits else 0):
                if not self._is_made():
                    self._write(_samples_in(self._tar))
        except OSError as error:
            raise Refusal(
                f"cannot keep the index of {self._tar} in {self._lock.parent}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder that can be written."
            ) from None

    def _is_made(self) -> bool:
        return self._summary.exists() and self._rows.exists()

    def _write(self, samples: list[tuple[bytes, Spans]]) -> None:
        extensions = list(dict.fromkeys(name for _, spans in samples for name in spans))
        if len(extensions) > _MAX_EXTENSIONS:
            raise Refusal(
                f"{self._tar} has over {_MAX_EXTENSIONS} file extensions, such as "
                f"{extensions[-1]}. The extension starts at a name's first dot, so keep dots out "
                "of the samples' names."
            )
        longest = max(len(key) for key, _ in samples)
        rows = np.array(
            [(key, [spans.get(name, (-1, 0)) for name in extensions]) for key, spans in samples],
            [("key", f"S{longest}"), ("spans", np.int64, (len(extensions), 2))],
        )
        shards: list[list[int]] = []
        for _, spans in samples:
            start, size = next(iter(spans.values()))
            if not shards or start - shards[-1][1] >= SHARD_BYTES:
                shards.append([0, start, 0])
            shards[-1][0] += 1
            shards[-1][2] = start + size
        partial = self._rows.with_suffix(".partial.npy")
        np.save(partial, rows)
        partial.replace(self._rows)
        partial.write_text(json.dumps({"extensions": extensions, "shards": shards}))
        partial.replace(self._summary)


def indexes_of(tars: list[str]) -> list[TarIndex]:
    """Return the index of each tar file, and make those that are missing.

    Ranks that start together share the work: each first skips the files that another is indexing,
    and waits for them in a second round.
    """
    indexes = [TarIndex(tar) for tar in tars]
    notice_at = time.monotonic() + _SECONDS_BEFORE_NOTICE
    for waits in (False, True):
        for index in indexes:
            index.make(waits)
            if time.monotonic() > notice_at and os.environ.get("RANK", "0") == "0":
                notice_at = float("inf")
                terminal.notice(
                    f"indexing {len(tars):,} tar files; later runs will reuse the indexes"
                )
    return indexes


def _samples_in(tar: str) -> list[tuple[bytes, Spans]]:
    """Return the key and the files of each sample in the tar.

    Files whose names are the same up to the first dot are one sample, unless that dot is part of
    the sample's name.
    """
    files = list(_files_in(tar))
    if not files:
        raise unreadable(tar, "it holds no file with a name such as 0001.jpg")
    name_endings = _name_endings([(stem, rest) for stem, rest, _ in files])
    samples: list[tuple[bytes, Spans]] = []
    latest: dict[str, Spans] = {}
    for stem, rest, span in files:
        ending = max(filter(rest.startswith, name_endings.get(stem, ())), key=len, default="")
        key, extension = f"{stem}.{ending}"[:-1], rest.removeprefix(ending).lower()
        if key not in latest or extension in latest[key]:
            latest[key] = {}
            samples.append((os.fsencode(key), latest[key]))
        latest[key][extension] = span
    return samples


def _name_endings(names: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Find the samples with dots in their names, from file names that are cut at the first dot.

    If most samples have a `jpg` and a `cls`, then a.v2.jpg and a.v2.cls are the sample a.v2, and
    the result is {"a": ["v2."]}. A lone a.seg.jpg is no whole sample, so it stays a file of a.
    """
    rests_of: dict[str, list[str]] = {}
    for stem, rest in names:
        rests_of.setdefault(stem, []).append(rest)
    counts = Counter(name for rests in rests_of.values() for name in set(map(str.lower, rests)))
    usual = {extension for extension, count in counts.items() if 2 * count > len(rests_of)}
    endings = {}
    for stem, rests in rests_of.items():
        extensions = set(map(str.lower, rests))
        # Beside a whole sample a, files such as a.right.jpg may well belong to it.
        if not usual or extensions <= usual or usual <= extensions:
            continue
        starts = {rest[: dot.end()] for rest in rests for dot in re.finditer(r"\.", rest)}
        endings[stem] = [s for s in starts if all(s.lower() + e in extensions for e in usual)]
    return endings


def _files_in(tar: str) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """Yield each file's name before and after its first dot, and its offset and size."""
    start = b""
    try:
        # Unbuffered, so that only the headers are read.
        with Path(tar).open("rb", buffering=0) as file:
            start = os.pread(file.fileno(), 8, 0)
            members = list(_members_of(file))
    except (tarfile.TarError, OSError) as error:
        if start.startswith(_COMPRESSED):
            raise Refusal(
                f"{tar} is compressed, so its samples cannot be read in place. Decompress it."
            ) from None
        raise unreadable(tar, f"it is cut short, or not a tar file ({error})") from None
    for member in members:
        # The pattern skips macOS's ._ files, and WebDataset's metadata such as __notes__.
        parts = re.fullmatch(r"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]+)", member.name)
        if member.isdir() or not parts:
            continue
        if not member.isreg() or member.issparse():
            raise Refusal(
                f"{member.name} in {tar} is a link or a sparse file. Pack it with tar "
                "--dereference --hard-dereference."
            )
        yield parts[1].removeprefix("./"), parts[2], (member.offset_data, member.size)


def _members_of(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        yield from archive
        # tarfile takes a missing or damaged header for the end, so check that only zeros follow.
        file.seek(archive.offset)
    rest = file.read(SHARD_BYTES)
    if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
        raise tarfile.ReadError(f"no header or end at byte {archive.offset:,}")
