"""Adding up the gradients of a step's micro-batches along a fixed tree, without the strategy."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.distributed.base import Runtime
from app.core.gradients.sparse import rows_of
from app.core.gradients.tree_reduce import TreeSum, spans_of
from app.core.loading.batches import LocalBatch, MicroBatch, micro_batch_indices
from app.core.optimizers import optimizers_within


class ExactSum:
    """Adds the micro-batches along one fixed binary tree, whichever rank runs them.

    A rank adds up the subtrees that it holds whole. Each rank then completes the tree for its share
    of the coordinates, so the traffic is about that of an all-reduce for each subtree.
    """

    def __init__(
        self, runtime: Runtime, parameters: list[nn.Parameter], optimizers: Iterable[Optimizer]
    ) -> None:
        self._ranks, self.parameters = runtime.ranks, parameters
        self._sizes = [parameter.numel() for parameter in parameters]
        # Gradients are added densely. SparseAdam must get back the rows that were looked up.
        self._sparse_tables: list[Tensor] = []
        for optimizer in optimizers:
            for each in optimizers_within(optimizer):
                if isinstance(each, torch.optim.SparseAdam):
                    for group in each.param_groups:
                        self._sparse_tables.extend(group["params"])
        # One flat row is added up for each pass. It holds, in this order:
        # - the gradients;
        # - for each row of SparseAdam's tables, 1 if the pass has looked it up;
        # - for each parameter, 1 if the pass has used it;
        # - padding, up to a multiple of the number of ranks.
        self._table_lengths = [len(parameter) for parameter in self._sparse_tables]
        used = sum(self._sizes) + sum(self._table_lengths) + len(parameters)
        self._padding = -used % runtime.ranks.size
        self._ones = torch.ones(len(parameters) + self._padding, device=runtime.device)
        self._tree = TreeSum()
        self._all_were_used = False

    def add(self, micro_batch: MicroBatch) -> None:
        """Move the gradients out of `.grad` into one flat row, and add that to the tree."""
        counts, gradients = self._ones.clone(), []
        for number, parameter in enumerate(self.parameters):
            if parameter.grad is None:
                counts[number] = 0
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(gradient.to_dense().reshape(-1))
        self._row = torch.cat([*gradients, *map(_looked_up, self._sparse_tables), counts])
        if not micro_batch.is_padding:
            self._tree.push(micro_batch.index, 1, self._row)
            self._all_were_used |= all(p.grad is not None for p in self.parameters)
        for parameter in self.parameters:
            parameter.grad = None

    def reduce(self, batch: LocalBatch) -> None:
        """Leave in each `.grad` the sum over all passes of all ranks. It is a collective."""
        ranks, count = self._ranks, batch.global_micro_batches
        spans = [
            spans_of(micro_batch_indices(rank, ranks.size, count)) for rank in range(ranks.size)
        ]
        own = [row for _, _, row in self._tree.stack]
        rows = torch.stack(own) if own else self._row.new_empty(0, len(self._row))
        columns = ranks.scatter_columns(rows, [len(rank_spans) for rank_spans in spans])
        tree = TreeSum()
        for span, row in zip(itertools.chain(*spans), columns, strict=True):
            tree.push(*span, row)
        *parts, counts, _ = ranks.all_gather_tensor(tree.total()).split(
            [*self._sizes, *self._table_lengths, len(self._sizes), self._padding]
        )
        sums, lookups = parts[: len(self._sizes)], parts[len(self._sizes) :]
        used = [1] * len(sums) if self._all_were_used else counts.tolist()
        targets, sources = [], []
        for parameter, gradient, was_used in zip(self.parameters, sums, used, strict=True):
            if was_used:
                # Keep the parameter's strides, or a fused optimizer would pair the wrong elements.
                parameter.grad = torch.empty_like(parameter)
                targets.append(parameter.grad)
                sources.append(gradient.view(parameter.shape))
        if targets:
            # One call for all. torch has no public name for its foreach kernels.
            torch._foreach_copy_(targets, sources)
        for table, lookup_counts in zip(self._sparse_tables, lookups, strict=True):
            if table.grad is not None:
                table.grad = rows_of(table.grad, lookup_counts.nonzero()[:, 0])
        self._tree, self._all_were_used = TreeSum(), False


def _looked_up(table: Tensor) -> Tensor:
    """Return a vector with 1 for each row of the table that has a gradient, and 0 for the rest."""
    rows = table.new_zeros(len(table))
    if table.grad is not None:
        rows[table.grad.to_sparse(1).coalesce().indices()[0]] = 1
    return rows
