"""Find one type for a Parquet column whose type differs between files.

Otherwise a batch's type would follow its samples, and in a worker its first sample alone.
"""

from typing import Any

import numpy as np
import pyarrow as pa

# Within each of these groups, every type gives the same Python values.
_TEXT = {"string", "large_string", "string_view"}
_BYTES = {"binary", "large_binary", "binary_view", "fixed_size_binary"}
_DECIMALS = {"decimal32", "decimal64", "decimal128", "decimal256"}


class TypeMismatchError(Exception):
    """Two types hold different kinds of values, such as text and numbers."""


def is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def is_list(kind: Any) -> bool:
    """Tell whether this is a list type. A map is not, though Arrow derives it from one."""
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def widened(own: Any, other: Any) -> Any:
    """Return the type `own`, with each number in it made wide enough for those of `other` too."""
    if own == other or pa.types.is_null(own) or pa.types.is_null(other):
        return own
    if is_number(own) and is_number(other):
        return pa.from_numpy_dtype(np.result_type(_dtype(own), _dtype(other)))
    if is_list(own) and is_list(other):
        item = widened(own.value_type, other.value_type)
        return own if item == own.value_type else pa.large_list(item)
    if pa.types.is_map(own) and pa.types.is_map(other):
        parts = widened(own.key_type, other.key_type), widened(own.item_type, other.item_type)
        return own if parts == (own.key_type, own.item_type) else pa.map_(*parts)
    if pa.types.is_struct(own) and pa.types.is_struct(other):
        if {field.name for field in own} == {field.name for field in other}:
            return pa.struct([f.with_type(widened(f.type, other[f.name].type)) for f in own])
    elif _family(own) == _family(other):
        return own
    raise TypeMismatchError


def _dtype(kind: Any) -> Any:
    return pa.array([], kind).to_numpy(zero_copy_only=False).dtype


def _family(kind: Any) -> object:
    """Return a value that is equal for types whose values can share a batch as they are."""
    if pa.types.is_dictionary(kind):
        return _family(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        return "tensor", kind.value_type
    if isinstance(kind, pa.BaseExtensionType):
        return _family(kind.storage_type)
    if kind.num_fields:
        return kind
    name = str(kind).partition("[")[0].partition("(")[0]  # without a unit, a size or a precision
    return next((group for group in (_TEXT, _BYTES, _DECIMALS) if name in group), name)
