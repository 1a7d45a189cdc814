"""Read Parquet files as a dataset of rows."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from app.core.system.machine import free_bytes
from app.data.finding_files import FileFormat, unreadable
from app.data.parquet_rows import Indices, Rows
from app.data.parquet_types import TypeMismatchError, widened
from app.data.shards import SHARD_BYTES, Files, ShardedDataset
from app.data.shared_cache import SharedCache
from app.errors import Refusal, suggest

_CACHE_BYTES = 2**30  # sizes the cache for random reads, where the run calls no keep_open
_MIN_SLOTS, _MAX_SLOTS = 4, 4096
_SHARE_OF_FREE_MEMORY = 0.5
_MAGIC = b"PAR1"
_FORMAT = FileFormat("a Parquet file", (".parquet", ".pq"), lambda start: start.startswith(_MAGIC))
# Decoding takes several times the memory of its result, so a shard is decoded in pieces.
_PIECE_BYTES = 2**24
_BYTES_TO_DECODE_A_VALUE = 8
_LARGE_SHARD_BYTES = 3 * SHARD_BYTES
_READ_BUFFER_BYTES = 2**16  # without a buffer, pyarrow reads a row group's whole column at once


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
        super().__init__(files, _FORMAT)
        self._transform = transform
        self.columns = [columns] if isinstance(columns, str) else list(columns or [])
        self._shards: list[tuple[int, range]] = []  # each shard's file number and row groups
        sizes, largest = [], 1
        schemas: dict[str, Any] = {}  # of each file whose schema differs from the one before it
        for number in range(len(self.shard_files)):
            metadata = self._metadata(number)
            schema = metadata.schema.to_arrow_schema()
            if not schemas or schema != next(reversed(schemas.values())):
                self._check_columns(number, schema.names)
                schemas[self.shard_files[number]] = schema
            for groups, rows, size in _runs_of_row_groups(metadata):
                self._shards.append((number, groups))
                sizes.append(rows)
                largest = max(largest, size)
        self._set_shard_sizes(sizes)
        self._mixed_types: dict[str, list[Any]] = {}  # of the columns whose numbers are widened
        if len(schemas) > 1:
            self._reconcile_types(schemas)
        for key in re.findall(r"([^/=]+)=[^/]*/", self.shard_files[0]):
            if not columns and key not in self.columns:
                self.notices.append(f"Parquet leaves out '{key}', which is only in folder names")
        self._reads, self._has_only_numbers = 0, True  # until a shard shows otherwise
        self._first_index_array = np.array(self._first_indices)
        self.keep_open(min(_MAX_SLOTS, max(_MIN_SLOTS, _CACHE_BYTES // largest)))

    def keep_open(self, shards: int) -> None:
        """Replace the cache with one that holds this many decoded shards."""
        self._kept_shards = max(1, min(shards, len(self._shards)))
        self._free_bytes = free_bytes()
        self._cache = SharedCache(self._kept_shards, self._load, Rows)

    def __getitem__(self, index: int) -> Any:
        shard, row = self._locate(index)
        sample = self._cache.use(shard, lambda rows: rows[row])
        self._reads += 1
        return self._transform(sample) if self._transform else sample

    def collated_by_default(self, indices: Indices) -> dict[str, Tensor] | None:
        """Return what `default_collate` makes of these rows, or None unless all are plain numbers.

        It takes all of a shard's rows at once, which is several times faster.
        """
        is_plain = type(self).__getitem__ is Parquet.__getitem__ and not self._transform
        if not (
            is_plain and self._has_only_numbers and 0 <= indices.min() <= indices.max() < len(self)
        ):
            return None
        order = indices.argsort()
        rising, parts = indices[order], []
        shards = self._first_index_array.searchsorted(rising, side="right") - 1
        bounds = [0, *(np.flatnonzero(np.diff(shards)) + 1).tolist(), len(shards)]
        for start, stop in itertools.pairwise(bounds):
            shard = int(shards[start])
            rows = rising[start:stop] - self._first_indices[shard]
            taken = self._cache.use(shard, partial(Rows.take, rows=rows))
            self._reads += len(rows)
            if taken is None:
                self._has_only_numbers = False
                return None
            parts += taken
        columns = {name: [part[name] for part in parts] for name in parts[0]}
        if any(len({(a.dtype, a.shape[1:]) for a in each}) > 1 for each in columns.values()):
            return None
        back = order.argsort()
        return {
            name: torch.from_numpy(np.concatenate(each)[back]) for name, each in columns.items()
        }

    def _load(self, shard: int) -> Any:
        """Decode a shard into Arrow's IPC format, which every worker can read without a copy."""
        self._warn_of_thrashing()
        number, groups = self._shards[shard]
        path, metadata = self.shard_files[number], self._metadata(number)
        rows, size = _rows_and_bytes_to_decode(metadata, groups)
        pieces = self._pieces(number, metadata, groups, max(1, rows * _PIECE_BYTES // size))
        try:
            content = _serialize(pieces, is_large=size > _LARGE_SHARD_BYTES)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(path, str(error).splitlines()[0].rstrip(".")) from None
        if len(content) * self._kept_shards > _SHARE_OF_FREE_MEMORY * self._free_bytes:
            warnings.warn(
                f"Parquet keeps {self._kept_shards} decoded shards, which may use up the memory. "
                "Name fewer `columns`, write smaller row groups or, with shuffle=shards, lower "
                "dataloader.shuffle_window or dataloader.streams.",
                stacklevel=1,
            )
        return content

    def _pieces(self, number: int, metadata: Any, groups: range, rows: int) -> Iterator[Any]:
        """Decode these row groups of a file, and yield them in record batches of `rows` rows."""
        path = self.shard_files[number]
        with pa.OSFile(path) as source:
            file = pq.ParquetFile(
                source,
                metadata=metadata,
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for piece in file.iter_batches(rows, groups, self.columns, use_threads=False):
                yield self._widen(piece, path) if self._mixed_types else piece
            self._require_unchanged(number, source.fileno())

    def _widen(self, piece: Any, path: str) -> Any:
        """Give each column's numbers the type that they have in all files."""
        arrays = []
        for name, array in zip(piece.schema.names, piece.columns, strict=True):
            wider = reduce(widened, self._mixed_types.get(name, []), array.type)
            try:
                arrays.append(array if wider == array.type else array.cast(wider))
            except pa.ArrowException as error:
                raise Refusal(
                    f"cannot read the column '{name}' of {path} as {wider}, which other files "
                    f"need: {error}. Write it with one type, or leave it out of `columns`."
                ) from None
        return pa.record_batch(arrays, piece.schema.names)

    def _reconcile_types(self, schemas: dict[str, Any]) -> None:
        """Note the columns whose numbers differ in type, and those whose types clash."""
        for name in self.columns:
            paths = {schema.field(name).type: path for path, schema in reversed(schemas.items())}
            try:
                wider = [kind for own in paths if (kind := reduce(widened, paths, own)) != own]
            except TypeMismatchError:
                if not self._transform:  # it gets each file's own values, and may reconcile them
                    self.notices.append(
                        f"the column '{name}' is {_types_in(paths)}, which the default collate "
                        "cannot join. Write it with one type, leave it out of `columns`, or "
                        "convert it in a `transform`"
                    )
                continue
            if wider and not self._mixed_types:
                self.notices.append(
                    f"the column '{name}' is {_types_in(paths)}, so Parquet reads it as "
                    f"{wider[0]}. Write it with one type to choose another"
                )
            if wider:
                self._mixed_types[name] = list(paths)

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
            raise unreadable(path, "it is cut short, or not a Parquet file")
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


def _rows_and_bytes_to_decode(metadata: Any, groups: range) -> tuple[int, int]:
    """Count the rows, and estimate their bytes. Repeated values take next to no room in a file."""
    chosen = [metadata.row_group(number) for number in groups]
    rows, stored = sum(g.num_rows for g in chosen), sum(g.total_byte_size for g in chosen)
    sample = max(chosen, key=lambda group: group.num_rows)
    values = sum(sample.column(n).num_values for n in range(sample.num_columns))
    return rows, max(1, stored, values * _BYTES_TO_DECODE_A_VALUE * rows // sample.num_rows)


def _serialize(pieces: Iterator[Any], is_large: bool) -> Any:
    """Return the record batches as one buffer in Arrow's IPC format."""
    # Arrow's own buffer is faster, but is copied as it grows, and Arrow keeps the old copies.
    sink = io.BytesIO() if is_large else pa.BufferOutputStream()
    first = next(pieces)
    with pa.ipc.new_stream(sink, first.schema) as writer:
        for piece in itertools.chain([first], pieces):
            writer.write_batch(piece)
    if not is_large:
        return sink.getvalue()
    pa.default_memory_pool().release_unused()  # makes room for the cache's copy
    return sink.getbuffer()


def _types_in(paths: dict[Any, str]) -> str:
    return " and ".join(f"{kind} in {path}" for kind, path in reversed(paths.items()))
