"""Sharding a model with FSDP2, and working with its sharded weights and optimizer state."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from app.core.distributed.base import Runtime, rows_of_shard
from app.core.distributed.fsdp.block_order import BlockOrderCheck
from app.core.distributed.fsdp.blocks import clone_outputs, copy_scalar_outputs, find_blocks
from app.core.distributed.fsdp.half_weights import (
    low_precision_notices,
    mixed_precision_policy,
    run_norms_in_fp32,
)
from app.core.distributed.fsdp.mixed_dtypes import of_odd_dtypes
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.process_group import COLLECTIVE_TIMEOUT
from app.core.distributed.ranks import Ranks
from app.core.gradients.sparse import sparse_tables
from app.core.nested import map_tensors
from app.core.system.memory import is_out_of_memory, return_freed_blocks
from app.errors import Refusal

# With more bytes of weights than this, saving memory matters more than avoiding page faults.
_LARGE_BYTES = 2**27
ShardPart = Callable[[nn.Module], None]


class ShardedModule(NamedTuple):
    """A module that FSDP has sharded."""

    root: Any
    parts: list[Any]  # its blocks, and last the root
    unsharded: list[nn.Parameter]  # what each rank keeps whole
    block_order: BlockOrderCheck


class ShardedRuntime(Runtime):
    """Shards the weights, gradients and optimizer state by rows, with `fully_shard`.

    It reduces the gradients in every pass, since FSDP keeps them unsharded while their sync is off.
    """

    needs_backward_after_forward = True
    updates_plain_tensors = False
    shards_weights = True

    def __init__(self, placement: Placement, ranks: Ranks, options: RuntimeOptions) -> None:
        super().__init__(placement, ranks, options)
        # With `exact`, a subclass adds the sharded gradients along the tree itself.
        self.needs_tree_sum = self.keeps_forward_writes = self.keeps_model_on_host = False
        replicas = options.replicas
        self.shard_count = placement.world_size // replicas
        self._mesh, self._replica_group = _mesh_and_replicas(self.device.type, replicas)
        self._sharded: dict[str, ShardedModule] = {}

    @property
    def _unsharded(self) -> list[nn.Parameter]:
        return [parameter for each in self._sharded.values() for parameter in each.unsharded]

    def shard(self, module: Any, name: str = "") -> Any:
        """Apply `fully_shard` to the module's blocks and then to the module, in place.

        The module replaces one that was sharded under the same name.
        """
        size = sum(parameter.nbytes for parameter in module.parameters())
        if self.device.type == "cpu" and size > _LARGE_BYTES:
            return_freed_blocks()
        _keep_recurrent_weights_in_place(module)
        for table in sparse_tables(module):
            table.sparse = False
            self.notices.add("FSDP has no sparse gradients, so embeddings get dense ones")
        blocks = find_blocks(module, self.options.blocks)
        if not blocks and self.options.blocks is None:
            self.notices.add(
                "FSDP found no blocks in a Sequential or ModuleList, so each pass gathers the "
                "whole model; name the classes of its layers in strategy.blocks"
            )
        self.notices.add(*low_precision_notices(blocks, self.options))
        parts = [*blocks, module]
        # fully_shard raises on scalars and on mixed types, so each rank keeps those whole.
        odd = of_odd_dtypes(parts, self.notices)
        unsharded = [p for p in module.parameters() if p.ndim == 0 or p in odd]
        shard_part = functools.partial(self._shard_part, unsharded=unsharded)
        self._shard_blocks(blocks, shard_part, name)
        module.register_forward_hook(copy_scalar_outputs)
        shard_part(module)
        module.register_forward_pre_hook(_keep_gathered_in_evaluation)
        # fully_shard has moved only the buffers and what it shards. Unsharded parameters and the
        # states of torchmetrics are neither.
        module.to(self.device)
        if self.options.low_precision:
            run_norms_in_fp32(module)
        block_order = BlockOrderCheck(module, blocks, self)
        self._sharded[name] = ShardedModule(module, parts, unsharded, block_order)
        self._whole_copies: dict[Tensor, nn.Parameter] = {}
        return module

    def _shard_blocks(self, blocks: list[nn.Module], shard: ShardPart, name: str) -> None:
        for block in blocks:
            block.register_forward_hook(clone_outputs)
            shard(block)

    def _shard_part(self, part: nn.Module, unsharded: list[nn.Parameter]) -> None:
        policy = mixed_precision_policy(self.options)
        fully_shard(part, mesh=self._mesh, mp_policy=policy, ignored_params=set(unsharded))
        if self._replica_group:
            self._average_over_replicas(part)

    def _average_over_replicas(self, part: Any) -> None:
        """Add a hook that averages a part's gradients over the replicas, after its reduce-scatter.

        FSDP's own two-dimensional mesh would add first and divide afterwards. That gives other bits
        than stored runs have, unless the number of replicas is a power of two.
        """

        def average(shard: Tensor) -> None:
            if shard.is_cuda:
                # FSDP has allocated the shard on another stream than this hook's. When gradients
                # accumulate, FSDP frees it at once, and the next block could overwrite it.
                shard.record_stream(torch.cuda.current_stream())
            dist.all_reduce(shard.div_(self.options.replicas), group=self._replica_group)

        part.set_all_reduce_hook(average)

    def average_gradients(self) -> None:
        for each in self._sharded.values():
            each.block_order.end_step()
        if self._unsharded:
            self.average_by_hand(self._unsharded)

    def check_optimizer(
        self, optimizer: Optimizer, needs_closure: bool, make: Callable[..., Any] | None = None
    ) -> None:
        if needs_closure:
            raise Refusal(
                f"{type(optimizer).__name__} steps with a closure, and so cannot work on FSDP's "
                "shards. Use strategy=ddp."
            )

    def step_optimizer(self, optimizer: Optimizer) -> None:
        try:
            with self.stepping(optimizer):
                optimizer.step()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            first_line = str(error).partition("\n")[0][:200]
            raise Refusal(
                f"{type(optimizer).__name__} cannot update weights that FSDP has sharded "
                f"({type(error).__name__}: {first_line}). Use strategy=ddp, or another optimizer."
            ) from None

    def reshard(self) -> None:
        for each in self._sharded.values():
            for part in each.parts:
                part.reshard()

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Swap in gathered copies of the parameters and gradients, and write their changes back.

        FSDP's own gathered copies would not do, since an assignment to `.data` detaches them from
        the memory that FSDP manages.
        """
        self.notices.add("under FSDP, each rank gathers the whole model for the task's hooks")
        self.reshard()
        (module,) = self._sharded.values()  # only a module from `setup` has a task
        slots: list[tuple[nn.Module, str, Tensor]] = [
            (owner, name, parameter)
            for owner in module.root.modules()
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            if isinstance(parameter, DTensor)
        ]
        # Use the same objects each time, since a hook may keep a list of them.
        if not self._whole_copies:
            self._whole_copies = {sharded: nn.Parameter() for _, _, sharded in slots}
        for sharded, whole in self._whole_copies.items():
            whole.requires_grad_(False).data = self._gathered(sharded.detach())
            whole.requires_grad = sharded.requires_grad
            if sharded.grad is not None:
                whole.grad = self._gathered(sharded.grad)
        # The hook may also reach the sharded gradients, through an optimizer. Such changes stay.
        gradients = {p: p.grad.clone() for p in self._whole_copies if p.grad is not None}
        for owner, name, sharded in slots:
            setattr(owner, name, self._whole_copies[sharded])
        with module.block_order.in_task_hook():
            yield
        for owner, name, sharded in slots:
            # A parameter that the hook has replaced stays, so that `Audit` can report it.
            if getattr(owner, name) is self._whole_copies[sharded]:
                setattr(owner, name, sharded)
        for sharded, whole in self._whole_copies.items():
            sharded.requires_grad = whole.requires_grad
            sharded.detach().copy_(self.placed_like(whole.detach(), sharded))
            if whole.grad is None:
                sharded.grad = None if sharded in gradients else sharded.grad
            else:
                now, before = self.placed_like(whole.grad, sharded), gradients.get(sharded)
                if before is None or not self.to_local(now).equal(self.to_local(before)):
                    sharded.grad = now
            whole.grad, whole.data = None, whole.new_empty(0)

    def _gathered(self, sharded: Tensor) -> Tensor:
        return self.full_tensor(sharded)

    def is_sharded_by_rows(self, tensor: object) -> bool:
        return isinstance(tensor, DTensor) and tensor.placements == (Shard(0),)

    def to_local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def full_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def full_tensors(self, value: Any) -> Any:
        return map_tensors(self.full_tensor, value)

    def own_rows(self, count: int) -> range:
        return rows_of_shard(count, self._mesh.get_local_rank(), self.shard_count)

    def from_own_rows(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        local = rows.view(len(self.own_rows(shape[0])), *shape[1:]).to(self.device)
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            local, self._mesh, [Shard(0)], shape=torch.Size(shape), stride=stride
        )

    def placed_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        """Copy a stored tensor, which may be sharded already, into the layout of `parameter`."""
        by_rows = isinstance(parameter, DTensor) and whole.shape[:1] == parameter.shape[:1]
        if by_rows and isinstance(whole, DTensor):
            return whole
        whole = self.full_tensor(whole)
        if not isinstance(parameter, DTensor) or whole.ndim == 0:
            return super().placed_like(whole, parameter)
        whole = whole.to_dense()  # SGD's momentum for a sparse table, from another strategy
        if not by_rows:
            return DTensor.from_local(whole.to(self.device, copy=True), self._mesh, [Replicate()])
        # If `whole` is memory-mapped, only these rows are read from its file.
        own = self.own_rows(len(whole))
        rows = whole[own.start : own.stop].clone(memory_format=torch.contiguous_format)
        return self.from_own_rows(rows, whole.shape)


@functools.cache  # creating a group is a collective, which a dry run must not start
def _mesh_and_replicas(device: str, replicas: int) -> tuple[DeviceMesh, dist.ProcessGroup | None]:
    """Return the mesh that shards one copy of the model, and the group that joins the replicas.

    Neighbouring ranks, such as those of a node, share a copy. With one replica the group is None.
    """
    assert dist.group.WORLD is not None
    if replicas == 1:
        return DeviceMesh.from_group(dist.group.WORLD, device), None
    # The groups of `init_device_mesh` would have torch's timeout, of 10 or 30 minutes.
    grid = torch.arange(dist.get_world_size()).view(replicas, -1)
    replica_group, shard_group = (
        dist.new_subgroups_by_enumeration(groups.tolist(), COLLECTIVE_TIMEOUT)[0]
        for groups in (grid.T, grid)
    )
    return DeviceMesh.from_group(shard_group, device), replica_group


def _keep_gathered_in_evaluation(root: Any, _: Any) -> None:
    """Keep the root's weights after a backward pass within an evaluation's forward pass."""
    root.set_reshard_after_backward(root.training, recurse=False)


def _keep_recurrent_weights_in_place(module: nn.Module) -> None:
    """Turn off `flatten_parameters` in every recurrent layer.

    On a GPU it would move the weights into a buffer of cuDNN's, which FSDP never fills again.
    """
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")


class ShardedDryRun(ShardedRuntime):
    """Needs as much memory as FSDP, but replaces its collectives by local copies."""

    def setup(self, module: nn.Module) -> nn.Module:
        self._replica_group = None
        self.shard(module)
        for part in self._sharded[""].parts:
            part.set_custom_all_gather(_LocalCollective())
            part.set_custom_reduce_scatter(_LocalCollective())
        return module

    def total_norm(self, tensors: list[Tensor]) -> Tensor:
        return super().total_norm([self.to_local(tensor) for tensor in tensors])

    def _gathered(self, sharded: Tensor) -> Tensor:
        return torch.zeros(sharded.shape, dtype=sharded.dtype, device=self.device)


class _LocalCollective:
    """Replaces FSDP's all-gather and reduce-scatter, and fills their buffers from this rank."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        length = min(len(output_tensor), len(input_tensor))
        for part in output_tensor.split(length):
            part.copy_(input_tensor[:length])
