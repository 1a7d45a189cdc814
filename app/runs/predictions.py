"""Writes predictions.parquet a few megabytes at a time, so that it need not fit in memory."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from app.core.system.files import replacing
from app.errors import Refusal

Columns = dict[str, Any]  # arrays or lists, with a row for each sample
_GROUP_BYTES = 2**23
_MOST_PARTS = 1000  # in one row group, since each part has an overhead of its own


def write_predictions(path: Path, parts: Iterable[Columns]) -> None:
    """Write batches of predictions to one Parquet file. The first row group sets the types."""
    groups = _row_groups(parts)
    first = next(groups)
    with replacing(path) as file, parquet.ParquetWriter(file, first.schema) as writer:
        for group in itertools.chain([first], groups):
            with _refusing_unstorable():
                writer.write_table(group.cast(first.schema))


def _row_groups(parts: Iterable[Columns]) -> Iterator[pa.Table]:
    """Collect batches of predictions into tables, each the size of one Parquet row group."""
    held: list[pa.Table] = []
    size = 0
    for part in parts:
        with _refusing_unstorable():
            held.append(pa.table({name: _arrow_array(column) for name, column in part.items()}))
        size += held[-1].nbytes
        if size > _GROUP_BYTES or len(held) == _MOST_PARTS:
            yield _concatenate(held)
            held, size = [], 0
    if held:
        yield _concatenate(held)


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    with _refusing_unstorable():
        if any(table.column_names != tables[0].column_names for table in tables):
            raise ValueError("the columns differ between batches")
        return pa.concat_tables(tables, promote_options="permissive")


@contextmanager
def _refusing_unstorable() -> Iterator[None]:
    """Turn an error about values that Arrow cannot store into a `Refusal`."""
    try:
        yield
    except (pa.ArrowNotImplementedError, ValueError, TypeError) as error:
        raise Refusal(
            f"the predictions cannot be stored ({str(error).splitlines()[0][:200]}). Give every "
            "batch the same columns. A column may hold numbers, text, dates or lists, all of one "
            "type."
        ) from None


def _arrow_array(column: Any) -> pa.Array:
    """Convert a column to an Arrow array. Dimensions after the first become nested lists."""
    if not isinstance(column, np.ndarray) or column.ndim == 1:
        return pa.array(column)
    # The lists have no fixed size, since another batch may be padded to a different length.
    rows, width = column.shape[:2]
    items = _arrow_array(column.reshape(rows * width, *column.shape[2:]))
    return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * width, items)
