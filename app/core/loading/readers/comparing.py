"""Comparing two samples in their types, their memory layouts and every bit of their values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from app.core.fingerprints import tensor_bytes


def are_same(one: Any, other: Any, within: tuple[int, ...] = ()) -> bool:
    """Tell whether two values have the same type, memory layout and bits.

    `within` holds the ids of the objects that contain `one`, so that a reference cycle ends.
    """
    if one is other or id(one) in within:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, str | bytes | int | set | frozenset):
        return bool(one == other)
    if isinstance(one, float):
        return repr(one) == repr(other)
    parts, others = _parts_of(one), _parts_of(other)
    return len(parts) == len(others) and all(
        are_same(*pair, (*within, id(one))) for pair in zip(parts, others, strict=True)
    )


def _parts_of(value: Any) -> list[Any]:
    """Return the parts by which a value is compared.

    For a tensor or an array, they include the order of its strides, since stacking keeps that.
    """
    if isinstance(value, Tensor):
        order = value.is_sparse or torch.empty_like(value).stride()
        return [str([value.dtype, value.shape, order]), bytes(tensor_bytes(value)), vars(value)]
    if type(value) is np.ndarray:
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return [str([value.dtype, value.shape, np.empty_like(value).strides]), content]
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    try:
        recipe = value.__reduce_ex__(4)  # what pickle would rebuild the value from
    except TypeError:
        return [id(value)]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
