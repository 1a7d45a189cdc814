"""Sparse gradients, which hold only the rows of a table that were looked up."""

import torch
from torch import Tensor, nn

from app.core.notices import Notices


def sparse_tables(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """Return the embeddings that have `sparse=True`.

    Other code, such as a call of `F.embedding`, may give sparse gradients too. That shows only in
    the backward pass, where `make_gradient_dense` deals with it.
    """
    kinds = nn.Embedding | nn.EmbeddingBag
    return [layer for layer in module.modules() if isinstance(layer, kinds) and layer.sparse]


def make_gradient_dense(name: str, parameter: Tensor, reason: str, notices: Notices) -> None:
    """Replace the parameter's gradient by a dense one if it is sparse, and give the reason."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = torch.zeros_like(parameter).add_(parameter.grad)
        notices.warn(f"the sparse gradient of {name} is made dense, since {reason}", kind=reason)


def dense_values(gradient: Tensor) -> Tensor:
    """Return the stored values of a sparse gradient, which have its norm, or a dense one as is."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def rows_of(dense: Tensor, rows: Tensor) -> Tensor:
    """Return a sparse tensor that holds only these rows of a dense one."""
    return torch.sparse_coo_tensor(rows[None], dense[rows], dense.shape, check_invariants=False)
