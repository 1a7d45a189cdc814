"""Read Parquet files as a dataset of rows."""

import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from app.core.system.machine import free_bytes
from app.data.shards import SHARD_BYTES, Files, ShardedDataset, unreadable
from app.data.shared_cache import SharedCache
from app.errors import Refusal, suggest

_CACHE_BYTES = 2**30  # sizes the cache for random reads, where the run calls no keep_open
_MIN_SLOTS, _MAX_SLOTS = 4, 4096
_SHARE_OF_FREE_MEMORY = 0.5
_MAGIC = b"PAR1"
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
Column = Callable[[int], Any]  # takes a row's number, and returns a copy of its value


class Parquet(ShardedDataset):
    """A map-style dataset whose samples are the rows of Parquet files, each as a dict by column.

    Numbers keep their type, and lists of numbers become tensors.
    """

    def __init__(
        self,
        files: Files,
        columns: list[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        super().__init__(files, (".parquet", ".pq"))
        self._transform = transform
        self.columns = [columns] if isinstance(columns, str) else list(columns or [])
        self._shards: list[tuple[int, range]] = []  # each shard's file number and row groups
        sizes, largest = [], 1
        for number in range(len(self.shard_files)):
            metadata = self._metadata(number)
            self._check_columns(number, metadata.schema.to_arrow_schema().names)
            for groups, rows, size in _runs_of_row_groups(metadata):
                self._shards.append((number, groups))
                sizes.append(rows)
                largest = max(largest, size)
        self._set_shard_sizes(sizes)
        for key in re.findall(r"([^/=]+)=[^/]*/", self.shard_files[0]):
            if not columns and key not in self.columns:
                self.notices.append(f"Parquet leaves out '{key}', which is only in folder names")
        self._reads = 0
        self.keep_open(min(_MAX_SLOTS, max(_MIN_SLOTS, _CACHE_BYTES // largest)))

    def keep_open(self, shards: int) -> None:
        """Replace the cache with one that holds this many decoded shards."""
        self._kept_shards = max(1, min(shards, len(self._shards)))
        self._free_bytes = free_bytes()
        self._cache = SharedCache(self._kept_shards, self._load, _columns_in)

    def __getitem__(self, index: int) -> Any:
        shard, row = self._locate(index)
        sample = self._cache.use(shard, lambda columns: {n: at(row) for n, at in columns.items()})
        self._reads += 1
        return self._transform(sample) if self._transform else sample

    def _load(self, shard: int) -> Any:
        """Decode a shard into Arrow's IPC format, which every worker can read without a copy."""
        self._warn_of_thrashing()
        number, groups = self._shards[shard]
        path, metadata = self.shard_files[number], self._metadata(number)
        try:
            with pa.OSFile(path) as source:
                file = pq.ParquetFile(
                    source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
                )
                table = file.read_row_groups(groups, self.columns, use_threads=False)
                self._require_unchanged(number, source.fileno())
        except (pa.ArrowException, OSError) as error:
            raise unreadable(path, str(error).splitlines()[0].rstrip(".")) from None
        content = pa.BufferOutputStream()
        with pa.ipc.new_stream(content, table.schema) as writer:
            writer.write_table(table.unify_dictionaries().combine_chunks())
        if content.tell() * self._kept_shards > _SHARE_OF_FREE_MEMORY * self._free_bytes:
            warnings.warn(
                f"Parquet keeps {self._kept_shards} decoded shards, which may use up the memory. "
                "Name fewer `columns`, write smaller row groups or, with shuffle=shards, lower "
                "dataloader.shuffle_window or dataloader.streams.",
                stacklevel=1,
            )
        return content.getvalue()

    def _warn_of_thrashing(self) -> None:
        evictions, mean_rows = self._cache.evictions, len(self) / len(self._shards)
        if evictions == 2 * self._kept_shards and evictions * mean_rows > 100 * self._reads:
            warnings.warn(
                f"Parquet decodes a whole shard for every few rows, since it holds only "
                f"{self._kept_shards} of {len(self._shards)}. Use dataloader.shuffle=shards; a "
                "dataset that wraps it must pass on shard_sizes and keep_open(shards).",
                stacklevel=1,
            )

    def _metadata(self, number: int) -> Any:
        """Read a file's metadata from its footer alone. pyarrow would read 64 kB to find it."""
        path, size = self.shard_files[number], self.file_sizes[number]
        ending = self._read(number, max(0, size - 8), 8)
        length = int.from_bytes(ending[:4], "little") + 8
        if ending[4:] != _MAGIC or length > size:
            raise unreadable(path, ("it is cut short, or not a Parquet file"))
        try:
            return pq.read_metadata(
                pa.BufferReader(_MAGIC + self._read(number, size - length, length))
            )
        except (pa.ArrowException, OSError):
            raise unreadable(path, "its footer is damaged") from None

    def _check_columns(self, number: int, names: list[str]) -> None:
        """Refuse a file that lacks a column. By default, the first file decides the columns."""
        self.columns = self.columns or [n for n in names if not n.startswith("__index_level_")]
        if missing := [name for name in self.columns if name not in names]:
            name = missing[0]
            raise Refusal(
                f"{self.shard_files[number]} has no column '{name}'. {suggest(str(name), names)}"
            )


def _runs_of_row_groups(metadata: Any) -> Iterator[tuple[range, int, int]]:
    """Group a file's row groups into shards. Yield each shard's groups, row count and bytes."""
    first = rows = size = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if rows and (size >= SHARD_BYTES or number + 1 == metadata.num_row_groups):
            yield range(first, number + 1), rows, size
            first, rows, size = number + 1, 0, 0


def _columns_in(content: memoryview) -> dict[str, Column]:
    """Parse a cached shard into one function for each column, which reads a row's value."""
    table = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
    # Arrow keeps more than 2 GB of text or bytes in several chunks.
    return {
        name: _column(column.chunk(0)) if column.num_chunks == 1 else partial(_as_python, column)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _column(array: Any) -> Column:
    if not array.null_count:
        return _column_without_nulls(array)
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    at, positions = _column_without_nulls(array.drop_null()), np.cumsum(is_valid) - 1
    return lambda row: at(positions[row]) if is_valid[row] else None


def _column_without_nulls(array: Any) -> Column:
    if isinstance(array, pa.DictionaryArray):
        return _column(array.dictionary_decode())
    if isinstance(array, pa.FixedShapeTensorArray):
        tensors = array.to_numpy_ndarray()
        return lambda row: torch.from_numpy(tensors[row].copy())
    if isinstance(array, pa.ExtensionArray):
        return _column(array.storage)
    if _is_number(array.type):
        at: Column = array.to_numpy(zero_copy_only=False).__getitem__
        return at
    if not isinstance(array, _LISTS):
        return partial(_as_python, array)
    offsets = np.cumsum(np.append(0, array.value_lengths().to_numpy()))
    items = array.flatten()
    if _is_number(items.type) and not items.null_count:
        numbers = items.to_numpy(zero_copy_only=False)
        return lambda row: torch.from_numpy(numbers[offsets[row] : offsets[row + 1]].copy())
    item_at = _column(items)
    return lambda row: _stack_if_possible(
        [item_at(n) for n in range(offsets[row], offsets[row + 1])]
    )


def _stack_if_possible(items: list[Any]) -> Any:
    """Stack the items if they are tensors of one shape, and otherwise return the list."""
    shapes = {item.shape if isinstance(item, torch.Tensor) else None for item in items}
    return torch.stack(items) if len(shapes) == 1 and None not in shapes else items


def _is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def _as_python(array: Any, row: int) -> Any:
    return array[row].as_py()
