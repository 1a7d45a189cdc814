"""Find large data files and read them in place, for the Parquet, tar and token datasets."""

import bisect
import glob
import itertools
import os
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from braceexpand import braceexpand

from app.errors import Refusal

# A larger file is read as several shards, so that a shuffle window of them fits into memory.
# Changing this size would change the order of the samples in stored runs.
SHARD_BYTES = 2**25
_MAX_OPEN_FILES = 128
_READ_AHEAD_STEP = 2**17  # by default, Linux reads no more than this for one posix_fadvise

Files = str | Path | Sequence[str | Path]


class ShardedDataset:
    """The base of map-style datasets whose samples lie in shards of large files.

    A subclass calls `_set_shard_sizes` with each shard's number of samples, in the order of the
    samples. A `number` is the index of a file in `shard_files`.
    """

    def __init__(self, files: Files, suffixes: tuple[str, ...]) -> None:
        self.shard_files: list[str] = []
        self.notices: list[str] = []
        patterns = [files] if isinstance(files, str | Path) else files
        for pattern in patterns:
            found = _expand_pattern(os.path.expanduser(pattern), suffixes)  # noqa: PTH111
            self.shard_files += found
            if missing := _gaps_in(found):
                more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
                self.notices.append(f"the numbered files of {pattern} lack {missing[0]}{more}")
        if not self.shard_files:
            raise Refusal("`files` is empty. Give a file, a folder, a pattern or a list of them.")
        self._versions = [_version(Path(path).stat()) for path in self.shard_files]
        self.file_sizes = [size for size, _ in self._versions]
        self._open: OrderedDict[int, BinaryIO] = OrderedDict()
        self._prefetched: OrderedDict[int, None] = OrderedDict()
        self._kept_shards = 0

    def _set_shard_sizes(self, sizes: list[int]) -> None:
        self.shard_sizes = sizes
        self._first_indices = list(itertools.accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self._first_indices[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": OrderedDict()}

    def keep_open(self, shards: int) -> None:
        """Note that the run reads whole shards, about this many at a time, so prefetching pays."""
        self._kept_shards = shards

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the sample's shard, and its index within that shard."""
        count = self._first_indices[-1]
        if not -count <= index < count:
            raise IndexError(f"there is no sample {index} among {count}")
        index %= count
        shard = bisect.bisect_right(self._first_indices, index) - 1
        return shard, index - self._first_indices[shard]

    def _read(self, number: int, offset: int, length: int) -> bytes:
        """Read bytes from a file. Workers can share its descriptor, since pread does not seek."""
        descriptor = self._file(number).fileno()
        content = os.pread(descriptor, length, offset)
        self._require_unchanged(number, descriptor)
        return content

    def _prefetch(self, shard: int, number: int, start: int, stop: int) -> None:
        """Ask the operating system to fetch a shard in one go, ahead of its many small reads."""
        if shard in self._prefetched:
            self._prefetched.move_to_end(shard)
        elif self._kept_shards and hasattr(os, "posix_fadvise"):  # macOS lacks it
            self._prefetched[shard] = None
            if len(self._prefetched) > self._kept_shards:
                self._prefetched.popitem(last=False)
            descriptor = self._file(number).fileno()
            for offset in range(start, stop, _READ_AHEAD_STEP):
                os.posix_fadvise(descriptor, offset, _READ_AHEAD_STEP, os.POSIX_FADV_WILLNEED)

    def _file(self, number: int) -> BinaryIO:
        """Return the open file. The least recently used one is closed if too many are open."""
        if number not in self._open:
            try:
                self._open[number] = Path(self.shard_files[number]).open("rb", 0)  # noqa: SIM115
            except OSError as error:
                raise unreadable(self.shard_files[number], error.strerror) from None
            if len(self._open) > _MAX_OPEN_FILES:
                self._open.popitem(last=False)[1].close()
        self._open.move_to_end(number)
        return self._open[number]

    def _require_unchanged(self, number: int, descriptor: int) -> None:
        status, (size, _) = os.fstat(descriptor), self._versions[number]
        if _version(status) != self._versions[number]:
            what = "been cut short" if status.st_size < size else "changed"
            raise Refusal(
                f"{self.shard_files[number]} has {what} since the run began. Restore it, and "
                "repeat the command."
            )


def unreadable(path: str, reason: object) -> Refusal:
    return Refusal(f"cannot read {path}: {reason}. Restore it from a copy, or leave it out.")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _expand_pattern(pattern: str, suffixes: tuple[str, ...]) -> list[str]:
    """Return the files that a path, a folder, a glob or a pattern such as {0..9}.tar names."""
    if "://" in pattern:
        raise Refusal(f"{pattern} is not on a file system. Download or mount it, and give a path.")
    try:
        names = [pattern] if Path(pattern).exists() else braceexpand(pattern, escape=False)
    except ValueError:  # an unbalanced brace
        names = [pattern]
    return [path for name in names for path in _files_at(name, suffixes)]


def _files_at(name: str, suffixes: tuple[str, ...]) -> list[str]:
    if Path(name).is_file():
        return [name]
    if Path(name).is_dir():
        inside = glob.glob("**", root_dir=name, recursive=True)  # noqa: PTH207
        # Spark and pyarrow keep their own metadata under names that begin with an underscore.
        found = [f"{name}/{n}" for n in inside if n.endswith(suffixes) and "/_" not in f"/{n}"]
        problem = f"holds no {' or '.join(suffixes)} file"
    else:
        found = glob.glob(name, recursive=True)  # noqa: PTH207
        problem = "matches no file" if re.search(r"[*?\[]", name) else "is missing"
    for path in found:
        if not Path(path).exists():
            raise unreadable(path, ("it is a broken link"))
    if not (files := sorted(path for path in found if Path(path).is_file())):
        raise Refusal(f"{name} {problem}. Check the path.")
    return files


def _gaps_in(paths: list[str]) -> list[str]:
    """Return the files that a series such as part-00.tar or part-00-of-12.parquet seems to lack."""
    series: dict[tuple[str, int, str], set[int]] = {}
    for path in paths:
        if parts := re.fullmatch(r"(.*?)(\d+)((?:-of-\d+)?\.[^\d/]+)", path):
            series.setdefault((parts[1], len(parts[2]), parts[3]), set()).add(int(parts[2]))
    return [name for key, numbers in series.items() for name in _missing_in_series(*key, numbers)]


def _missing_in_series(prefix: str, digits: int, suffix: str, numbers: set[int]) -> Iterator[str]:
    total = re.match(r"-of-(\d+)", suffix)
    last = max(numbers)
    if total and 0 in numbers:
        last = max(last, int(total[1]) - 1)
    expected = range(min(numbers), last + 1)
    if len(expected) <= 2 * len(numbers):  # or else they are dates, or a chosen few
        names = (f"{prefix}{n:0{digits}}{suffix}" for n in expected if n not in numbers)
        yield from (Path(name).name for name in names if not Path(name).exists())
