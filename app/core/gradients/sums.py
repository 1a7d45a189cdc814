"""The two ways to add up the gradients of a step's micro-batches."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.distributed.base import Runtime
from app.core.gradients.sparse import rows_of
from app.core.gradients.tree_reduce import TreeSum, spans_of
from app.core.loading.batches import LocalBatch, MicroBatch, micro_batch_indices
from app.core.optimizers import optimizers_within


class RunningSum:
    """autograd adds a rank's passes, and the strategy averages over the ranks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.divisor = runtime.gradient_divisor

    def defers_sync(self, is_last_pass: bool) -> bool:
        """Whether the strategy should leave the gradient of this pass on its rank."""
        return not is_last_pass

    def add(self, micro_batch: MicroBatch) -> None:
        """After each backward pass."""

    def reduce(self, batch: LocalBatch) -> None:
        """Leave in each `.grad` the sum over all passes of all ranks, divided by `divisor`."""
        self._runtime.average_gradients()


class PairwiseSum(RunningSum):
    """exact=true: adds along one fixed binary tree over the micro-batches, whoever holds them.

    A rank adds up the subtrees that it holds whole. Each rank then completes the tree for its
    share of the coordinates, so the traffic is about that of an all-reduce for each subtree.
    """

    def __init__(
        self, runtime: Runtime, parameters: list[nn.Parameter], optimizers: Iterable[Optimizer]
    ) -> None:
        super().__init__(runtime)
        self.divisor, self.parameters = 1, parameters
        self._sizes = [parameter.numel() for parameter in parameters]
        # Gradients are added densely. SparseAdam must get back the rows that were looked up.
        self._sparse = [
            parameter
            for optimizer in optimizers
            for each in optimizers_within(optimizer)
            for group in (each.param_groups if isinstance(each, torch.optim.SparseAdam) else [])
            for parameter in group["params"]
        ]
        # A row holds the gradients, then a count of lookups for each row of those tables, then a
        # count for each parameter of the passes that used it, then padding up to a multiple of
        # the ranks.
        self._lookups = [len(parameter) for parameter in self._sparse]
        used = sum(self._sizes) + sum(self._lookups) + len(parameters)
        self._padding = -used % runtime.ranks.size
        self._ones = torch.ones(len(parameters) + self._padding, device=runtime.device)
        self._tree = TreeSum()
        self._all_were_used = False

    def defers_sync(self, is_last_pass: bool) -> bool:
        return True

    def add(self, micro_batch: MicroBatch) -> None:
        counts, gradients = self._ones.clone(), []
        for number, parameter in enumerate(self.parameters):
            if parameter.grad is None:
                counts[number] = 0
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(gradient.to_dense().reshape(-1))
        self._row = torch.cat([*gradients, *map(_looked_up, self._sparse), counts])
        if not micro_batch.is_padding:
            self._tree.push(micro_batch.index, 1, self._row)
            self._all_were_used |= all(p.grad is not None for p in self.parameters)
        for parameter in self.parameters:
            parameter.grad = None

    def reduce(self, batch: LocalBatch) -> None:
        ranks, count = self._runtime.ranks, batch.global_micro_batches
        spans = [
            spans_of(micro_batch_indices(rank, ranks.size, count)) for rank in range(ranks.size)
        ]
        own = [row for _, _, row in self._tree.stack]
        rows = torch.stack(own) if own else self._row.new_empty(0, len(self._row))
        columns = ranks.scatter_columns(rows, [len(of_rank) for of_rank in spans])
        tree = TreeSum()
        for span, row in zip([s for of_rank in spans for s in of_rank], columns, strict=True):
            tree.push(*span, row)
        *parts, counts, _ = ranks.concatenate(tree.total()).split(
            [*self._sizes, *self._lookups, len(self._sizes), self._padding]
        )
        sums, lookups = parts[: len(self._sizes)], parts[len(self._sizes) :]
        used = [1] * len(sums) if self._all_were_used else counts.tolist()
        targets, sources = [], []
        for parameter, gradient, was_used in zip(self.parameters, sums, used, strict=True):
            if was_used:
                # In the parameter's strides, or a fused optimizer would pair the wrong elements.
                parameter.grad = torch.empty_like(parameter)
                targets.append(parameter.grad)
                sources.append(gradient.view(parameter.shape))
        if targets:
            torch._foreach_copy_(targets, sources)
        for table, of_rows in zip(self._sparse, lookups, strict=True):
            if table.grad is not None:
                table.grad = rows_of(table.grad, of_rows.nonzero()[:, 0])
        self._tree, self._all_were_used = TreeSum(), False


def _looked_up(table: Tensor) -> Tensor:
    rows = table.new_zeros(len(table))
    if table.grad is not None:
        rows[table.grad.to_sparse(1).coalesce().indices()[0]] = 1
    return rows
