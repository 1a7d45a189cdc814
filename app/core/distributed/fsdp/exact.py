"""exact=true under FSDP: the bits of plain torch, with gradients that stay sharded.

The ranks take a step's micro-batches in turn, so a pass covers consecutive indices of the tree in
tree_reduce.py. In place of FSDP's reduce-scatter, each rank receives its rows of every rank's
gradient, and adds them along that tree.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.distributed.fabric import FSDPRuntime
from app.core.distributed.fsdp.blocks import clone_outputs_keeping_strides
from app.core.distributed.fsdp.exact_check import GradientCheck
from app.core.distributed.fsdp.exact_inputs import InputBypass
from app.core.distributed.fsdp.exact_norms import norms_of_whole
from app.core.distributed.fsdp.exact_optimizer import on_aligned_rows, require_same_bits_by_rows
from app.core.distributed.fsdp.sharding import ShardPart
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.ranks import Ranks
from app.core.gradients.sparse import sparse_tables
from app.core.gradients.tree_reduce import TreeSum, spans_of, sum_spans
from app.core.optimizers import is_fused
from app.errors import Refusal


class ExactFSDPRuntime(FSDPRuntime):
    """Runs FSDP with a reduce-scatter of its own, which adds the gradients in a fixed order."""

    interleaves_micro_batches = True
    updates_plain_tensors = True

    def __init__(self, placement: Placement, ranks: Ranks, options: RuntimeOptions) -> None:
        super().__init__(placement, ranks, options)
        self.gradient_divisor, self._dtype = 1, torch.float32
        self._reduce_scatter = _TreeReduceScatter(self._replica_group)
        # Each of these is kept by the name of its module.
        self._parameters: dict[str, list[nn.Parameter]] = {}
        self._checks: dict[str, GradientCheck] = {}
        self._input_bypasses: dict[str, InputBypass] = {}

    def shard(self, module: Any, name: str = "") -> Any:
        if sparse_tables(module):
            raise Refusal(
                "FSDP has no sparse gradients, so exact=true could not give the same result as "
                "under other strategies. Give the embeddings sparse=False, or use strategy=ddp."
            )
        super().shard(module, name)
        self._parameters[name] = list(module.parameters())
        trained_types = {p.dtype for p in module.parameters() if p.requires_grad}
        self._dtype = functools.reduce(torch.promote_types, trained_types, self._dtype)
        self._reduce_scatter.dtype = self._dtype
        module.register_forward_pre_hook(lambda *_: self._input_bypasses[name].forget())
        for part in self._sharded[name].parts:
            part.set_custom_reduce_scatter(self._reduce_scatter)
            part.set_gradient_divide_factor(1)
            part.set_force_sum_reduction_for_comms(True)
        self._checks[name] = GradientCheck(module, self._dtype, self)
        self._sharded[name].block_order.on_gradient = self._checks[name].note_gradient
        return module

    def _shard_blocks(self, blocks: list[nn.Module], shard: ShardPart, name: str) -> None:
        for block in blocks:
            block.register_forward_hook(clone_outputs_keeping_strides)
        self._input_bypasses[name] = InputBypass(blocks, shard, self.device)

    def _average_over_replicas(self, part: Any) -> None:
        """Do nothing, since `_TreeReduceScatter` adds over the replicas too."""

    def begin_gradient(self, micro_batches: int) -> None:
        for check in self._checks.values():
            check.begin_gradient()
        self._indices_left = range(micro_batches)
        self._trees: dict[Tensor, TreeSum] = defaultdict(TreeSum)
        self._added: list[tuple[int, int]] = []  # the spans of the passes so far

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, and move its gradients from `.grad` into the parameters' trees."""
        size = self.ranks.size
        indices, self._indices_left = self._indices_left[:size], self._indices_left[size:]
        self._reduce_scatter.indices = indices
        for bypass in self._input_bypasses.values():
            loss = bypass.tied_to(loss)
        super().backward(loss)
        self._reduce_scatter.indices = range(0)
        sums = self._sums_of_rows() | self._sums_of_unsharded(indices)
        for parameter in {**self._trees, **sums}:
            self._push(parameter, sums.get(parameter), spans_of(indices))
            parameter.grad = None
        self._added += spans_of(indices)
        for check in self._checks.values():
            check.end_pass(indices)

    def average_gradients(self) -> None:
        """Leave each tree's total in `.grad`. It is a sum, so `gradient_divisor` is 1."""
        for each in self._sharded.values():
            each.block_order.end_step()
        for parameter, tree in self._trees.items():
            total = tree.total().to(parameter.dtype)
            if self.is_sharded_by_rows(parameter):
                parameter.grad = self.from_own_rows(total, parameter.shape)
            else:
                parameter.grad = self.placed_like(total.view(parameter.shape), parameter)
        self._trees.clear()
        for check in self._checks.values():
            check.compare()

    def check_optimizer(
        self, optimizer: Optimizer, needs_closure: bool, make: Callable[..., Any] | None = None
    ) -> None:
        super().check_optimizer(optimizer, needs_closure, make)
        if not is_fused(optimizer):
            require_same_bits_by_rows(optimizer, make)

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[object]:
        return on_aligned_rows(optimizer, self) if is_fused(optimizer) else nullcontext()

    def total_norm(self, tensors: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(norms_of_whole(tensors, self._mesh))

    def _push(self, parameter: Tensor, sums: Tensor | None, spans: list[tuple[int, int]]) -> None:
        """Add a pass's sums, one for each span, to the parameter's tree.

        A pass that has not used the parameter adds zeros, as under other strategies.
        """
        size = self.to_local(parameter.detach()).numel()

        def zeros(count: int) -> Tensor:
            return torch.zeros(count, size, dtype=self._dtype, device=self.device)

        if parameter not in self._trees:
            for span in self._added:
                self._trees[parameter].push(*span, zeros(1)[0])
        if sums is None:
            sums = zeros(len(spans))
        for span, row in zip(spans, sums, strict=True):
            self._trees[parameter].push(*span, row)

    @torch.no_grad()
    def _sums_of_rows(self) -> dict[Tensor, Tensor]:
        """Return this pass's sums for this rank's rows of each sharded parameter.

        FSDP has made each `.grad` a view of the reduce-scatter's output. The view's offset tells
        which columns of the sums belong to the parameter.
        """
        sums: dict[Tensor, Tensor] = {}
        results, claimed = self._reduce_scatter.results, set()
        for parameter in itertools.chain(*self._parameters.values()):
            if parameter.grad is None or not self.is_sharded_by_rows(parameter):
                continue
            local = self.to_local(parameter.grad)
            if self.ranks.size == 1:  # FSDP then exchanges nothing
                sums[parameter] = local.reshape(1, -1).to(self._dtype)
                continue
            address = local.untyped_storage().data_ptr()
            claimed.add(address)
            sums[parameter] = results[address][1].narrow(1, local.storage_offset(), local.numel())
        if results.keys() - claimed:
            raise Refusal(
                "a block gets its gradient in several backward passes, as under reentrant "
                "checkpointing, so FSDP cannot add it as exact=true needs. Use "
                "use_reentrant=False, strategy.blocks=[] or strategy=ddp."
            )
        results.clear()
        return sums

    def _sums_of_unsharded(self, indices: range) -> dict[Tensor, Tensor]:
        """Return this pass's sums for the unsharded parameters that any rank has used.

        FSDP ignores these, so their gradients are exchanged here.
        """
        parameters = self._unsharded
        if not parameters:
            return {}
        used = self.ranks.all_reduce_max([p.grad is not None for p in parameters])
        own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        flat = torch.cat([each.to(self._dtype).reshape(-1) for each in own])
        sums = sum_spans(self.ranks.all_gather_tensor(flat).view(self.ranks.size, -1), indices)
        columns = sums.split([p.numel() for p in parameters], dim=1)
        return dict(itertools.compress(zip(parameters, columns, strict=True), used))


class _TreeReduceScatter:
    """Replaces FSDP's reduce-scatter. It leaves its sums in `results`, and not in the output."""

    def __init__(self, replica_group: dist.ProcessGroup | None) -> None:
        self._replica_group = replica_group
        self.dtype = torch.float32  # in which the gradients are added
        # The micro-batches of this pass, one for each rank. Any further ranks run padding.
        self.indices = range(0)
        # Maps an output's address to that output and to the sums, a row for each span of the pass.
        self.results: dict[int, tuple[Tensor, Tensor]] = {}

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        if not self.indices:  # a backward pass in an evaluation, whose gradients are dropped
            return
        rows = torch.empty_like(input_tensor)
        dist.all_to_all_single(rows, input_tensor, group=group)
        rows = rows.view(group.size(), -1).to(self.dtype)
        sums = (
            self._sum_over_replicas(rows) if self._replica_group else sum_spans(rows, self.indices)
        )
        self.results[output_tensor.untyped_storage().data_ptr()] = output_tensor, sums

    def _sum_over_replicas(self, rows: Tensor) -> Tensor:
        """Add up this replica's rows, and then join the subtrees of all replicas."""
        group: Any = self._replica_group
        indices = [self.indices[n * len(rows) :][: len(rows)] for n in range(group.size())]
        spans = [spans_of(each) for each in indices]
        own = rows.new_zeros(max(map(len, spans)), rows.shape[1])
        own[: len(spans[group.rank()])] = sum_spans(rows, indices[group.rank()])
        received = [torch.empty_like(own) for _ in spans]
        dist.all_gather(received, own, group=group)
        tree = TreeSum()
        for replica_spans, sums in zip(spans, received, strict=True):
            for span, row in zip(replica_spans, sums, strict=False):
                tree.push(*span, row)
        return torch.stack([row for _, _, row in tree.stack])
