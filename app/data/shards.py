"""Read large data files in place, for the Parquet, tar and token datasets."""

import bisect
import itertools
import os
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from app.data.finding_files import FileFormat, find_files, unreadable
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

    def __init__(self, files: Files, file_format: FileFormat) -> None:
        self.shard_files: list[str] = []
        self.notices: list[str] = []
        patterns = [files] if isinstance(files, str | Path) else files
        for pattern in patterns:
            found, notices = find_files(os.path.expanduser(pattern), file_format)  # noqa: PTH111
            self.shard_files += found
            self.notices += notices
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


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
