"""DDP and FSDP through Lightning Fabric. Nothing else in the engine imports Lightning.

Fabric is left in fp32. Its mixed precision would turn fp16 into bf16 on a CPU, and would round
every float of a batch, targets included. `Precision` applies autocast instead, alike on every
runtime.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, SparseAdam

from app.core.distributed.base import Runtime
from app.core.distributed.fsdp.sharding import ShardedDryRun, ShardedRuntime
from app.core.distributed.root import Root
from app.core.gradients.autograd import graph_of, is_reentrant
from app.core.gradients.sparse import dense_values, make_gradient_dense, rows_of, sparse_tables
from app.core.nested import tensors_in
from app.core.optimizers import parameters_of
from app.errors import Refusal

_ONLY_EMBEDDINGS = "DDP takes sparse ones only from an nn.Embedding or nn.EmbeddingBag"


class _FabricRuntime(Runtime):
    """Sets up Fabric on ranks that are running already, for both DDP and FSDP."""

    survives_a_failed_pass = False

    def _set_up(self, module: nn.Module, strategy: Strategy) -> nn.Module:
        # Fabric would announce each rank, and advise a matmul precision other than the run's. It
        # uses the last of these loggers once the rest of Lightning has been imported.
        for name in ("fabric", "fabric.utilities.rank_zero", "pytorch.utilities.rank_zero"):
            logging.getLogger(f"lightning.{name}").setLevel(logging.WARNING)
        self._fabric = Fabric(
            accelerator=self.device.type,
            strategy=strategy,
            devices=self.placement.gpus or self.placement.ranks_per_node,
            num_nodes=self.placement.nodes,
            # The ranks are running already. Fabric's launcher would repeat the command line.
            plugins=TorchElasticEnvironment(),
        )
        threads = torch.get_num_threads()
        self._fabric.launch()
        torch.set_num_threads(threads)  # launch() picks a count of its own
        self._module = self._fabric.setup_module(module, move_to_device=False)
        return self._module

    def backward(self, loss: Tensor) -> None:
        self._fabric.backward(loss)


class _DDP(DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """Do not refuse `SyncBatchNorm` on a CPU, where `SharedStatistics` stands in for it."""


class _DDPStrategy(DDPStrategy):
    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        """Wrap the module in DDP, on the current stream.

        Fabric's own method uses a side stream, about which torch warns in every backward pass.
        """
        # `BufferSync` broadcasts the buffers, so DDP need not. torch 2.13 renamed this option.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        option = "forward_sync_buffers" if renamed else "broadcast_buffers"
        buffers: dict[str, Any] = {option: False}
        # Looking for unused parameters lets any model run, and makes DDP keep its first buckets.
        # Rebuilding them after one step would make a resumed run add in another order.
        return _DDP(module, find_unused_parameters=True, gradient_as_bucket_view=True, **buffers)


class DDPRuntime(_FabricRuntime):
    """Runs a model under DistributedDataParallel, with a whole copy on each rank."""

    def setup(self, module: nn.Module) -> nn.Module:
        self._trainable = [p for p in module.parameters() if p.requires_grad]
        self._sparse_weights = [t.weight for t in sparse_tables(module) if t.weight.requires_grad]
        if self._sparse_weights and self.device.type == "cuda" and not self.needs_tree_sum:
            raise Refusal(
                "NCCL cannot add up the gradients of an embedding with sparse=True. Give it "
                "sparse=False, or set exact=true, which adds them densely."
            )
        self._averages_by_hand, self._this_pass = False, ExitStack()
        self._first_pass_hook = module.register_forward_hook(self._detect_reentrant_checkpoint)
        super().setup(module)
        self._made_dense: dict[Tensor, str] = {}
        if not self.needs_tree_sum:  # which adds the gradients without DDP
            tables = set(self._sparse_weights)
            named = module.named_parameters()
            self._made_dense = {p: name for name, p in named if p.requires_grad and p not in tables}
        for parameter, name in self._made_dense.items():
            parameter.register_post_accumulate_grad_hook(
                partial(make_gradient_dense, name, reason=_ONLY_EMBEDDINGS, notices=self.notices)
            )
        return self._set_up(module, _DDPStrategy())

    def expect_gradients(self, modules: Mapping[str, nn.Module], trained: list[Tensor]) -> None:
        """Wrap all modules in one DDP, which takes the parameters that are trainable just now."""
        frozen_for_now = [p for p in trained if not p.requires_grad]
        for parameter in frozen_for_now:
            parameter.requires_grad = True
        self.setup(Root(modules))
        for parameter in frozen_for_now:
            parameter.requires_grad = False

    def end_forward(self, loss: Tensor) -> Tensor:
        # All that DDP needs from a forward pass is its output, to prepare the backward pass.
        prepared: Tensor = self._module(loss)
        return prepared

    def check_optimizer(
        self, optimizer: Optimizer, needs_closure: bool, make: Callable[..., Any] | None = None
    ) -> None:
        if not isinstance(optimizer, SparseAdam):
            return
        parameters = parameters_of(optimizer)
        if names := [self._made_dense[p] for p in parameters if p in self._made_dense]:
            raise Refusal(
                f"SparseAdam needs a sparse gradient for {names[0]}, and {_ONLY_EMBEDDINGS}. Use "
                "such a layer with sparse=True, or set exact=true."
            )

    @contextmanager
    def no_sync(self, enabled: bool) -> Iterator[None]:
        if not enabled:
            # DDP fails on an unused sparse embedding, so give each an empty gradient first.
            for table in self._sparse_weights:
                if table.grad is None:
                    table.grad = rows_of(table.detach(), table.new_empty(0, dtype=torch.long))
        skips_sync = enabled or self._averages_by_hand
        with self._fabric.no_backward_sync(self._module, skips_sync), self._this_pass:
            yield

    def average_gradients(self) -> None:
        if self._averages_by_hand:
            self.average_by_hand(self._trainable)
        for table in self._sparse_weights:
            if table.grad is not None and not dense_values(table.grad).numel():
                table.grad = None  # no rank has used it

    def _detect_reentrant_checkpoint(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """Turn off DDP's averaging if the first pass with gradients has a reentrant checkpoint.

        Such a checkpoint hides parameters from DDP, which then takes them for unused. The gradients
        are averaged after the last backward pass instead.
        """
        if not torch.is_grad_enabled():
            return
        self._first_pass_hook.remove()
        if self.needs_tree_sum:  # DDP does not average at all
            return
        found = any(map(is_reentrant, graph_of(tensors_in(output))))
        if self.ranks.is_true_on_any(found):
            self._averages_by_hand = True
            self._this_pass.enter_context(self._fabric.no_backward_sync(self._module))
            self.notices.add(
                "with reentrant checkpointing, gradients are exchanged after the backward pass; "
                "use_reentrant=False lets DDP exchange them during it, which is faster"
            )

    def _dry_run_class(self) -> type[Runtime]:
        return _DDPDryRun


class _DDPDryRun(Runtime):
    """Needs as much memory as DDP, by allocating its gradient buckets, but sends nothing."""

    def setup(self, module: nn.Module) -> nn.Module:
        module = super().setup(module)
        self._buckets = [torch.zeros_like(p) for p in module.parameters() if p.requires_grad]
        return module


class FSDPRuntime(_FabricRuntime, ShardedRuntime):
    """Runs a model under FSDP2, with a shard of the weights on each rank."""

    def setup(self, module: nn.Module) -> nn.Module:
        return self._shard_through_fabric(module, "")

    def add_module(self, name: str, module: nn.Module) -> None:
        # Each module has a root of its own, since its optimizer is built before the next is added.
        self._shard_through_fabric(Root({name: module}), name)

    def begin_forward(self, trains: bool) -> None:
        for each in self._sharded.values():
            each.root.training = trains
            each.root.run_pre_hooks()

    def end_forward(self, loss: Tensor) -> Tensor:
        for each in self._sharded.values():
            loss = each.root.run_post_hooks(loss)
        return loss

    def end_scoring(self) -> None:
        for each in self._sharded.values():
            each.root.run_post_hooks(None)

    def _shard_through_fabric(self, module: nn.Module, name: str) -> nn.Module:
        if self.options.channels_last:
            self.notices.add("under FSDP, channels_last converts the inputs but not the weights")
        # Fabric's FSDPStrategy refuses CPUs; FSDP2 through this strategy runs on gloo too.
        strategy = ModelParallelStrategy(
            lambda module, _: self.shard(module, name),
            data_parallel_size=self.ranks.size,
            tensor_parallel_size=1,
        )
        return self._set_up(module, strategy)

    def _dry_run_class(self) -> type[Runtime]:
        return ShardedDryRun
