"""Read single rows of a decoded Parquet shard, without copying its columns."""

import bisect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from app.data.parquet_types import is_list, is_number

Indices = NDArray[np.int64]
Column = Callable[[int], Any]  # takes a row's number, and returns a copy of its value


class Rows:
    """The rows of a shard in Arrow's IPC format, each as a dict by column."""

    def __init__(self, content: memoryview) -> None:
        batches = list(pa.ipc.open_stream(pa.py_buffer(content)))
        self._starts = list(itertools.accumulate(map(len, batches), initial=0))
        self._batches = [
            dict(zip(batch.schema.names, map(_column, batch.columns), strict=True))
            for batch in batches
        ]
        self._arrays = [_as_arrays(batch) for batch in batches]

    def __getitem__(self, row: int) -> dict[str, Any]:
        batch = bisect.bisect_right(self._starts, row) - 1
        row -= self._starts[batch]
        return {name: at(row) for name, at in self._batches[batch].items()}

    def take(self, rows: Indices) -> list[dict[str, Any]] | None:
        """Return these rising rows in parts, each with an array by column, if all are numbers."""
        if None in self._arrays:
            return None
        parts = (
            [rows]
            if len(self._arrays) == 1
            else np.split(rows, rows.searchsorted(self._starts[1:-1]))
        )
        return [
            {name: array[own - start] for name, array in arrays.items()}
            for arrays, start, own in zip(self._arrays, self._starts, parts, strict=False)
            if arrays
        ]


def _as_arrays(batch: Any) -> dict[str, Any] | None:
    """View each column as an array with a row for each sample, or return None if one is not so."""
    arrays = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        shape, values = [len(column)], column
        if isinstance(column, pa.FixedSizeListArray) and not column.null_count:
            shape, values = [len(column), column.type.list_size], column.flatten()
        # Not `isinstance`, since a MapArray is a ListArray that cannot be flattened.
        elif type(column) in (pa.ListArray, pa.LargeListArray) and not column.null_count:
            lengths = np.unique(np.diff(column.offsets.to_numpy()))
            if len(lengths) == 1:
                shape, values = [len(column), lengths[0]], column.flatten()
        if values.null_count or not is_number(values.type):
            return None
        arrays[name] = values.to_numpy(zero_copy_only=False).reshape(shape)
    return arrays


def _column(array: Any) -> Column:
    at = _column_ignoring_nulls(array)
    if not array.null_count:
        return at
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    return lambda row: at(row) if is_valid[row] else None


def _column_ignoring_nulls(array: Any) -> Column:
    if isinstance(array, pa.FixedShapeTensorArray):
        return _tensors(array)
    if isinstance(array, pa.ExtensionArray):
        return _column(array.storage)
    if is_number(array.type):
        buffers = [None, array.buffers()[1]]  # without the mask of nulls, NumPy needs no copy
        numbers = pa.Array.from_buffers(array.type, len(array), buffers, offset=array.offset)
        at: Column = numbers.to_numpy(zero_copy_only=False).__getitem__
        return at
    if is_list(array.type):
        return _lists(array)
    return lambda row: array[row].as_py()


def _tensors(array: Any) -> Column:
    if not array.null_count and not array.storage.values.null_count:
        tensors = array.to_numpy_ndarray()
        return lambda row: torch.from_numpy(tensors[row].copy())
    flat_at = _lists(array.storage)

    def at(row: int) -> Any:
        """Take only the layout from to_numpy_ndarray, which makes up a number for a null."""
        if not isinstance(flat := flat_at(row), torch.Tensor):
            return flat
        layout = array[row : row + 1].to_numpy_ndarray()[0]
        strides = [stride // layout.itemsize for stride in layout.strides]
        return flat.as_strided(layout.shape, strides).contiguous()

    return at


def _lists(array: Any) -> Column:
    items = array.values
    if isinstance(array, pa.FixedSizeListArray):
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        offsets = array.offsets.to_numpy()
    if not is_number(items.type):
        item_at = _column(items)
        return lambda row: _stack_if_possible(
            [item_at(n) for n in range(offsets[row], offsets[row + 1])]
        )
    if items.null_count:
        return lambda row: _numbers_with_nulls(items[offsets[row] : offsets[row + 1]])
    numbers = items.to_numpy(zero_copy_only=False)
    return lambda row: torch.from_numpy(numbers[offsets[row] : offsets[row + 1]].copy())


def _numbers_with_nulls(items: Any) -> Any:
    """Return a tensor with NaN for each null. Whole numbers have no NaN, so they stay a list."""
    if items.null_count and not pa.types.is_floating(items.type):
        return list(map(_column(items), range(len(items))))
    return torch.from_numpy(items.to_numpy(zero_copy_only=False, writable=True))


def _stack_if_possible(items: list[Any]) -> Any:
    """Stack the items if they are tensors of one shape, and otherwise return the list."""
    shapes = {item.shape if isinstance(item, torch.Tensor) else None for item in items}
    return torch.stack(items) if len(shapes) == 1 and None not in shapes else items
