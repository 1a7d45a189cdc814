"""DDP and FSDP through Lightning Fabric. Nothing else imports Lightning.

Fabric is left in fp32. Its mixed precision would turn fp16 into bf16 on a CPU, and would round
every float of a batch, targets included; `Precision` does the same on every runtime instead.
"""

import inspect
import itertools
import logging
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from app.runtime.blocks import clone_outputs, find_blocks
from app.runtime.plain import Runtime


class _FabricRuntime(Runtime):
    def _set_up(self, module: nn.Module, strategy: Strategy) -> nn.Module:
        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
        logging.getLogger("lightning.fabric.utilities.rank_zero").setLevel(logging.WARNING)
        self._fabric = Fabric(
            accelerator=self.device.type,
            strategy=strategy,
            devices=self.placement.gpus or self.placement.ranks_a_node,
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


class _DDPStrategy(DDPStrategy):
    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        """Fabric's own builds DDP on a side stream, about which torch warns in every backward."""
        # The loop keeps the buffers in step. torch 2.13 renamed this option.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        buffers: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        # Looking for unused parameters lets any model run, and makes DDP keep its first buckets.
        # Rebuilding them after one step would make a resumed run add in another order.
        return DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=True, **buffers
        )


class DDPRuntime(_FabricRuntime):
    def prepare(self, module: nn.Module) -> nn.Module:
        return self._set_up(super().prepare(module), _DDPStrategy())

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[object]:
        return self._fabric.no_backward_sync(self._module, enabled=more_to_come)


class FSDPRuntime(_FabricRuntime):
    """Reduces gradients in every pass, since FSDP keeps them whole while their sync is off."""

    def prepare(self, module: nn.Module) -> nn.Module:
        if self.config.channels_last:
            self.notices.append("under FSDP, channels_last converts the inputs but not the weights")
        # Fabric's FSDPStrategy refuses CPUs; FSDP2 through this strategy runs on gloo too.
        strategy = ModelParallelStrategy(
            self._shard, data_parallel_size=self.ranks.size, tensor_parallel_size=1
        )
        return self._set_up(module, strategy)

    def _shard(self, module: Any, meshes: DeviceMesh) -> Any:
        # fully_shard raises on scalar parameters, so each rank keeps those whole.
        self._scalars = [parameter for parameter in module.parameters() if parameter.ndim == 0]
        for scalar in self._scalars:
            scalar.data = scalar.data.to(self.device)
        blocks = find_blocks(module, self.config.strategy.blocks)
        if not blocks and self.config.strategy.blocks is None:
            self.notices.append(
                "FSDP found no blocks in a Sequential or ModuleList, so each pass gathers the "
                "whole model; name their classes in strategy.blocks"
            )
        for block in blocks:
            block.register_forward_hook(clone_outputs)
        for part in [*blocks, module]:
            fully_shard(part, mesh=meshes["data_parallel"], ignored_params=set(self._scalars))
        return module

    def average_gradients(self) -> None:
        if not self._scalars:
            return
        # A rank may have used a scalar that another has not.
        used = self.ranks.highest([scalar.grad is not None for scalar in self._scalars])
        for scalar in itertools.compress(self._scalars, used):
            scalar.grad = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
            dist.all_reduce(scalar.grad.div_(self.ranks.size))

    def is_whole_on_every_rank(self) -> bool:
        return False

    def own_rows(self, tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, DTensor) and tensor.placements == (Shard(0),):
            return tensor.to_local()
        return None

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def placed_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor) or whole.ndim == 0:
            return super().placed_like(whole, parameter)
        by_rows = len(whole) == len(parameter)
        placements = parameter.placements if by_rows else [Replicate()]
        # Every rank has read the tensor, so nothing is sent. The clone lets go of the other rows.
        shard = distribute_tensor(whole, parameter.device_mesh, placements, src_data_rank=None)
        return shard.clone()
