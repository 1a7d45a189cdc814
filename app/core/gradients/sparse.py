"""Embeddings with `sparse=True`, whose gradients hold only the rows that were looked up."""

from typing import Any

import torch
from torch import Tensor, nn


def sparse_tables(module: nn.Module) -> list[Any]:
    """Return the submodules that have `sparse=True`."""
    return [layer for layer in module.modules() if getattr(layer, "sparse", None) is True]


def dense_values(gradient: Tensor) -> Tensor:
    """Return the stored values of a sparse gradient, which have its norm, or a dense one as is."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def rows_of(dense: Tensor, rows: Tensor) -> Tensor:
    """Return a sparse tensor that holds only these rows of a dense one."""
    return torch.sparse_coo_tensor(rows[None], dense[rows], dense.shape, check_invariants=False)
