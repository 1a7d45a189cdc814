"""A step's gradient: the two ways to add up its micro-batches, its scale, norm and clipping."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from app.loading.batches import LocalBatch, MicroBatch, places_of
from app.runtime.plain import Runtime
from app.runtime.sparse import dense_values, rows_of
from app.runtime.subtrees import Subtrees, spans_of
from app.training.optimizer_state import optimizers_within
from app.training.updates import Update


class RunningSum:
    """autograd adds a rank's passes, and the strategy averages over the ranks."""

    def __init__(self, runtime: Runtime, update: Update) -> None:
        self._runtime, self.parameters = runtime, list(update.parameters.values())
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

    def __init__(self, runtime: Runtime, update: Update) -> None:
        super().__init__(runtime, update)
        self.divisor, parameters = 1, self.parameters
        self._sizes = [parameter.numel() for parameter in parameters]
        # Gradients are added densely. SparseAdam must get back the rows that were looked up.
        self._sparse = [
            parameter
            for optimizer in update.optimizers
            for each in optimizers_within(optimizer.optimizer)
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
        self._subtrees = Subtrees()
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
        if not micro_batch.is_filler:
            self._subtrees.push(micro_batch.place, 1, self._row)
            self._all_were_used |= all(p.grad is not None for p in self.parameters)
        for parameter in self.parameters:
            parameter.grad = None

    def reduce(self, batch: LocalBatch) -> None:
        ranks, count = self._runtime.ranks, batch.global_micro_batches
        spans = [spans_of(places_of(rank, ranks.size, count)) for rank in range(ranks.size)]
        own = [row for _, _, row in self._subtrees.stack]
        rows = torch.stack(own) if own else self._row.new_empty(0, len(self._row))
        columns = ranks.scatter_columns(rows, [len(of_rank) for of_rank in spans])
        tree = Subtrees()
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
        self._subtrees, self._all_were_used = Subtrees(), False


def _looked_up(table: Tensor) -> Tensor:
    rows = table.new_zeros(len(table))
    if table.grad is not None:
        rows[table.grad.to_sparse(1).coalesce().indices()[0]] = 1
    return rows


@torch.no_grad()
def scale_gradients(parameters: list[nn.Parameter], factor: float, runtime: Runtime) -> None:
    """On a GPU, in one launch for each type. A list of mixed kinds would take one a tensor."""
    kinds: dict[object, list[Tensor]] = defaultdict(list)
    for gradient in [runtime.to_local(p.grad) for p in parameters if p.grad is not None]:
        if gradient.is_cpu and gradient.itemsize < 4:
            gradient.mul_(factor)  # there, `_foreach_mul_` would round the factor to a half
        else:
            kinds[gradient.device, gradient.dtype, gradient.layout].append(gradient)
    for gradients in kinds.values():
        torch._foreach_mul_(gradients, factor)


def gradient_norm(parameters: list[nn.Parameter], runtime: Runtime) -> Tensor:
    gradients = [dense_values(p.grad) for p in parameters if p.grad is not None]
    return runtime.total_norm(gradients)


def clip_gradients(parameters: list[nn.Parameter], most: float, norm: Tensor) -> None:
    """As `clip_grad_norm_`, which refuses sparse gradients."""
    factor = (most / (norm + 1e-6)).clamp(max=1)
    if factor.is_cpu and factor == 1:  # asking a GPU would wait for it
        return
    dense = [p for p in parameters if p.grad is not None and not p.grad.is_sparse]
    torch.nn.utils.clip_grads_with_norm_(dense, most, norm)
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad * factor
