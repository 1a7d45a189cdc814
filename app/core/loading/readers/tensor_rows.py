"""Reading a whole batch of a `TensorDataset` at once, with the same bits as `default_collate`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

Indices = NDArray[np.int64]


def collated_rows(dataset: Any, indices: Indices) -> list[Tensor] | None:
    """Return the batch at these indices, or None unless all its samples are plain tensor rows.

    It looks through `Subset` and `ConcatDataset`, anew on each call, since a dataset may change.
    """
    read = getattr(type(dataset), "__getitem__", None)
    if read is TensorDataset.__getitem__:
        return _rows_of(dataset.tensors, indices)
    if read is Subset.__getitem__:
        within = _subset_indices(dataset.indices, indices)
        return None if within is None else collated_rows(dataset.dataset, within)
    if read is ConcatDataset.__getitem__:
        return _rows_of_concat(dataset, indices)
    return None


def _rows_of(tensors: tuple[Tensor, ...], indices: Indices) -> list[Tensor] | None:
    if not all(_can_select_rows(tensor, indices) for tensor in tensors):
        return None
    try:
        return [tensor.index_select(0, torch.from_numpy(indices)) for tensor in tensors]
    except RuntimeError:  # index_select does not support every dtype
        return None


def _can_select_rows(tensor: Any, indices: Indices) -> bool:
    """Tell whether `index_select` gives the same tensor as stacking these rows would.

    `torch.stack` keeps a layout such as channels_last, which changes a convolution's bits.
    """
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.is_cpu:
        return False
    if tensor.requires_grad or tensor.is_nested or tensor.is_quantized:
        return False
    strides = list(tensor.stride()[1:])
    is_in_order = tensor.ndim < 4 or strides == sorted(strides, reverse=True)
    return is_in_order and 0 <= indices.min() <= indices.max() < len(tensor)


def _subset_indices(table: Any, indices: Indices) -> Indices | None:
    """Map indices through a `Subset`'s table. Return None unless that gives plain integers."""
    if not 0 <= indices.min() <= indices.max() < len(table):
        return None
    if isinstance(table, Tensor) and table.is_cpu:
        table = table.numpy()
    if isinstance(table, np.ndarray):
        found: Any = table[indices]
    elif isinstance(table, list | tuple | range):
        found = [table[index] for index in indices.tolist()]
        if not isinstance(found[0], int | np.integer):  # such as the keys of a dataset by name
            return None
    else:
        return None
    numbers = np.asarray(found)
    return numbers.astype(np.int64) if numbers.dtype.kind in "iu" and numbers.ndim == 1 else None


def _rows_of_concat(dataset: ConcatDataset[Any], indices: Indices) -> list[Tensor] | None:
    if not 0 <= indices.min() <= indices.max() < len(dataset):
        return None
    starts = [0, *dataset.cumulative_sizes]
    owners = np.searchsorted(starts, indices, side="right") - 1
    parts: list[list[Tensor]] = []
    for owner in np.unique(owners):
        part = collated_rows(dataset.datasets[owner], indices[owners == owner] - starts[owner])
        if part is None or (parts and _dtypes_and_shapes(part) != _dtypes_and_shapes(parts[0])):
            return None
        parts.append(part)
    original_order = torch.from_numpy(owners.argsort(kind="stable").argsort())
    return [
        torch.cat(column).index_select(0, original_order) for column in zip(*parts, strict=True)
    ]


def _dtypes_and_shapes(batch: list[Tensor]) -> list[tuple[torch.dtype, torch.Size]]:
    return [(tensor.dtype, tensor.shape[1:]) for tensor in batch]
