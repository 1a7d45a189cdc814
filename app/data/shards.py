"""What the datasets of large files share: finding the files, and reading them in place."""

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

# A larger file is read as several shards, so that a window of them fits into memory. The order of
# stored runs depends on it.
SHARD_BYTES = 2**25
_MOST_OPEN_FILES = 128
_READ_AHEAD_STEP = 2**17  # Linux heeds no more than this of one request, by default

Files = str | Path | Sequence[str | Path]


class ShardedDataset:
    """A subclass fills in `shard_sizes`, in the order of the samples."""

    def __init__(self, files: Files, suffixes: tuple[str, ...]) -> None:
        self.shard_files: list[str] = []
        self.notices: list[str] = []
        for pattern in [files] if isinstance(files, str | Path) else files:
            found = _expanded(os.path.expanduser(pattern), suffixes)  # noqa: PTH111
            self.shard_files += found
            if missing := _gaps_in(found):
                more = f" and {len(missing) - 1} more" * (len(missing) > 1)
                self.notices.append(f"the numbered files of {pattern} lack {missing[0]}{more}")
        if not self.shard_files:
            raise Refusal("`files` is empty. Give a file, a folder, a pattern or a list of them.")
        self._versions = [_version(Path(path).stat()) for path in self.shard_files]
        self.file_sizes = [size for size, _ in self._versions]
        self._open: OrderedDict[int, BinaryIO] = OrderedDict()
        self._requested: OrderedDict[int, None] = OrderedDict()
        self._kept_shards = 0

    def _set_shard_sizes(self, sizes: list[int]) -> None:
        self.shard_sizes = sizes
        self._first_indices = list(itertools.accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self._first_indices[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": OrderedDict()}

    def keep_open(self, shards: int) -> None:
        """The run reads all of each shard that it begins, and about this many at a time."""
        self._kept_shards = shards

    def _locate(self, index: int) -> tuple[int, int]:
        """The shard, and the sample's number within it."""
        count = self._first_indices[-1]
        if not -count <= index < count:
            raise IndexError(f"there is no sample {index} among {count}")
        index %= count
        shard = bisect.bisect_right(self._first_indices, index) - 1
        return shard, index - self._first_indices[shard]

    def _read(self, number: int, offset: int, length: int) -> bytes:
        """From the file of that number. Workers may share it, since this moves no position."""
        descriptor = self._file(number).fileno()
        content = os.pread(descriptor, length, offset)
        self._require_unchanged(number, descriptor)
        return content

    def _request(self, shard: int, number: int, start: int, stop: int) -> None:
        """Have the system fetch a shard in one go, ahead of its many small reads."""
        if shard in self._requested:
            self._requested.move_to_end(shard)
        elif self._kept_shards and hasattr(os, "posix_fadvise"):  # macOS lacks it
            self._requested[shard] = None
            if len(self._requested) > self._kept_shards:
                self._requested.popitem(last=False)
            descriptor = self._file(number).fileno()
            for offset in range(start, stop, _READ_AHEAD_STEP):
                os.posix_fadvise(descriptor, offset, _READ_AHEAD_STEP, os.POSIX_FADV_WILLNEED)

    def _file(self, number: int) -> BinaryIO:
        if number not in self._open:
            try:
                self._open[number] = Path(self.shard_files[number]).open("rb", 0)  # noqa: SIM115
            except OSError as error:
                raise unreadable(self.shard_files[number], error.strerror) from None
            if len(self._open) > _MOST_OPEN_FILES:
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


def _expanded(pattern: str, suffixes: tuple[str, ...]) -> list[str]:
    if "://" in pattern:
        raise Refusal(f"{pattern} is not on a file system. Download or mount it, and give a path.")
    try:
        names = [pattern] if Path(pattern).exists() else braceexpand(pattern, escape=False)
    except ValueError:  # a brace by itself
        names = [pattern]
    return [path for name in names for path in _files_at(name, suffixes)]


def _files_at(name: str, suffixes: tuple[str, ...]) -> list[str]:
    if Path(name).is_file():
        return [name]
    if Path(name).is_dir():
        inside = glob.glob("**", root_dir=name, recursive=True)  # noqa: PTH207
        # Spark and pyarrow keep their own notes under names that begin with an underscore.
        found = [f"{name}/{n}" for n in inside if n.endswith(suffixes) and "/_" not in f"/{n}"]
        problem = f"holds no {' or '.join(suffixes)} file"
    else:
        found = glob.glob(name, recursive=True)  # noqa: PTH207
        problem = "matches no file" if re.search(r"[*?\[]", name) else "is missing"
    for path in found:
        if not Path(path).exists():
            raise unreadable(path, "it is a link to nothing")
    if not (files := sorted(path for path in found if Path(path).is_file())):
        raise Refusal(f"{name} {problem}. Check the path.")
    return files


def _gaps_in(paths: list[str]) -> list[str]:
    """Files that a series such as part-00.tar or part-00-of-12.parquet seems to lack."""
    series: dict[tuple[str, int, str], set[int]] = {}
    for path in paths:
        if parts := re.fullmatch(r"(.*?)(\d+)((?:-of-\d+)?\.[^\d/]+)", path):
            series.setdefault((parts[1], len(parts[2]), parts[3]), set()).add(int(parts[2]))
    return [name for key, numbers in series.items() for name in _lacking(*key, numbers)]


def _lacking(prefix: str, digits: int, suffix: str, numbers: set[int]) -> Iterator[str]:
    total = re.match(r"-of-(\d+)", suffix)
    last = max(*numbers, int(total[1]) - 1) if total and 0 in numbers else max(numbers)
    expected = range(min(numbers), last + 1)
    if len(expected) <= 2 * len(numbers):  # or else they are dates, or a chosen few
        names = (f"{prefix}{n:0{digits}}{suffix}" for n in expected if n not in numbers)
        yield from (Path(name).name for name in names if not Path(name).exists())
