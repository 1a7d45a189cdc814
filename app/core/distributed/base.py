"""The runtime for a single device, which the others extend, and the choice of a runtime."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.batch_norm.statistics import SharedStatistics
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.precision import Precision
from app.core.distributed.ranks import Ranks
from app.core.notices import Notices
from app.core.seeding import seed_all


def rows_of_shard(count: int, shard: int, shards: int) -> range:
    """Return one shard's rows as `torch.chunk` cuts them, which may leave the last shards none."""
    rows_per_shard = math.ceil(count / shards)
    return range(min(count, shard * rows_per_shard), min(count, (shard + 1) * rows_per_shard))


class Runtime:
    """Runs a model on one device. The runtimes of DDP and FSDP override what differs for them.

    Code outside this folder never asks for the strategy. It uses these methods and attributes.
    """

    # Whether a step can be run again after a pass has failed. DDP and FSDP cannot, since the
    # failure leaves them in the middle of their communication.
    survives_a_failed_pass = True
    # Whether a forward pass with gradients must be followed by a backward pass through the model.
    needs_backward_after_forward = False
    # Whether rank r runs the micro-batches r, r + ranks and so on, in place of consecutive ones.
    interleaves_micro_batches = False
    # Whether optimizers work on ordinary tensors, which most of torch's fused kernels need.
    updates_plain_tensors = True
    # Whether each rank holds only a part of the weights between passes.
    shards_weights = False

    def __init__(self, placement: Placement, ranks: Ranks, options: RuntimeOptions) -> None:
        self.placement, self.ranks, self.options = placement, ranks, options
        self.shard_count = 1  # the number of ranks that share one copy of the weights
        self.gradient_divisor = ranks.size  # what `average_gradients` divides the ranks' sum by
        # Whether the caller must add up the gradients along a fixed tree, without the strategy.
        self.needs_tree_sum = options.exact
        # Whether what a forward pass writes to a parameter lasts, and holds for the whole run.
        self.keeps_forward_writes = placement.world_size == 1
        self.device = torch.device("cpu")
        if placement.gpus:
            self.device = torch.device("cuda", placement.gpus[ranks.local_rank])
            torch.cuda.set_device(self.device)
        # Whether the model stays in the host's memory as it was built.
        self.keeps_model_on_host = self.device.type == "cpu"
        self._deferred: list[Callable[[], object]] = []
        self.notices = Notices(options.safeguards)
        self.notices.add(*placement.notices)
        self.precision = Precision(options.precision, self.device, self.notices)
        self.batch_norm = SharedStatistics(ranks, self.device, options)

    def for_dry_run(self) -> "Runtime":
        """Return a runtime whose steps need as much memory, but talk to no other rank.

        One rank can then run out of memory without hanging the others.
        """
        alone = Ranks()
        alone.local_rank = self.ranks.local_rank
        runtime = self._dry_run_class()(self.placement, alone, self.options)
        # Loss scaling could skip the step that makes the optimizer's state.
        runtime.precision.scaler = torch.amp.GradScaler(self.device.type, enabled=False)
        return runtime

    def _dry_run_class(self) -> type["Runtime"]:
        return Runtime

    def setup(self, module: nn.Module) -> nn.Module:
        """Put a module on the device under the strategy, and return the wrapper to call.

        All code that uses the weights must run within that wrapper's `forward`, and a second call
        replaces the first. A loop that cannot keep to that uses `add_module` instead.
        """
        return self._to_device(module)

    def _to_device(self, module: nn.Module) -> nn.Module:
        module.to(self.device)
        if self.options.channels_last:
            # Module.to(memory_format=...) would raise on the weights of a 3-D convolution.
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return module

    def share_batch_norm(self, module: nn.Module) -> None:
        """Let the module's batch norm layers share their statistics, as far as the options ask."""
        self.batch_norm.add_layers(module, has_process_group=self.placement.strategy != "none")
        # DDP's messages would get between those of the layers, in an order that differs by rank.
        self.needs_tree_sum |= bool(self.batch_norm.layers) and not self.shards_weights

    def seeded_autocast(self, seed: int) -> AbstractContextManager[object]:
        """Seed all generators, and return the autocast context for a forward pass."""
        seed_all(seed, self.device)
        return self.precision.autocast()

    # A loop that calls its modules itself

    def add_module(self, name: str, module: nn.Module) -> None:
        """Put one of several modules under the strategy, in place. It replaces one of this name.

        The loop then calls its modules as it likes, between `begin_forward` and `end_forward`.
        """
        self._to_device(module)

    def expect_gradients(self, modules: Mapping[str, nn.Module], trained: list[Tensor]) -> None:
        """Say which parameters of the added modules may get gradients. It is a collective."""

    def begin_forward(self, trains: bool) -> None:
        """Make the added modules ready to be called. With `trains`, a backward pass will follow."""

    def end_forward(self, loss: Tensor) -> Tensor:
        """End a forward pass that trains, and return the loss to give to `backward`."""
        return loss

    def end_scoring(self) -> None:
        """End a forward pass that does not train. Call `reshard` after the last of them."""

    # Gradients

    def begin_gradient(self, micro_batches: int) -> None:
        """Prepare for the passes of a batch that has this many micro-batches over all ranks."""

    def no_sync(self, enabled: bool) -> AbstractContextManager[object]:
        """Wrap a forward and a backward pass. If enabled, their gradient stays on this rank."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def average_gradients(self) -> None:
        """Leave the mean of the ranks' gradients in `.grad`, after a batch's last pass."""

    def average_by_hand(self, parameters: list[nn.Parameter]) -> None:
        """Average gradients that the strategy does not reduce. Some ranks may lack some."""
        are_used = self.ranks.all_reduce_max([p.grad is not None for p in parameters])
        gradients = []
        for parameter in itertools.compress(parameters, are_used):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        if gradients:
            # One kernel launch for all. torch has no public name for its foreach kernels.
            torch._foreach_div_(gradients, self.ranks.size)
        for gradient in gradients:
            self.ranks.all_reduce_sum_into(gradient)

    def total_norm(self, tensors: list[Tensor]) -> Tensor:
        """Return the norm of all these tensors together. It is a collective."""
        return self.full_tensor(torch.nn.utils.get_total_norm(tensors))

    # Optimizers

    def check_optimizer(
        self, optimizer: Optimizer, needs_closure: bool, make: Callable[..., Any] | None = None
    ) -> None:
        """Refuse an optimizer that cannot work here. `make` builds another one, for a trial."""

    def step_optimizer(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[object]:
        """Wrap a call of `optimizer.step()` that does not go through `step_optimizer`."""
        return nullcontext()

    # The device

    def defer(self, check: Callable[[], object]) -> None:
        """Run a function that reads values from the device, without waiting for them now.

        On a GPU it runs in the next `synchronize`, which comes before anything is scored or saved.
        On a CPU it runs at once.
        """
        if self.device.type == "cuda":
            self._deferred.append(check)
        else:
            check()

    def wait_for_device(self) -> None:
        """Wait until the device has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def synchronize(self) -> None:
        """Wait for the device, and then run the functions that were deferred."""
        self.wait_for_device()
        checks, self._deferred = self._deferred, []
        for check in checks:
            check()

    # Tensors that may be sharded

    def reshard(self) -> None:
        """Free the gathered weights that forward passes without a backward pass have left."""

    def whole_weights(self) -> AbstractContextManager[object]:
        """Give the module unsharded parameters within the block. Changes to them are kept."""
        return nullcontext()

    def is_sharded_by_rows(self, tensor: object) -> bool:
        """Tell whether this rank holds only some of the tensor's rows."""
        return False

    def to_local(self, tensor: Tensor) -> Tensor:
        """Return the part of a tensor that this rank holds."""
        return tensor

    def own_rows(self, count: int) -> range:
        """Return which rows this rank holds of a sharded tensor that has `count` of them."""
        return rows_of_shard(count, self.ranks.rank % self.shard_count, self.shard_count)

    def from_own_rows(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Make a sharded tensor of this shape from this rank's rows, which may be flattened."""
        return rows.view(*shape)

    def full_tensor(self, tensor: Tensor) -> Tensor:
        """Gather the whole of a tensor that may be sharded. It is a collective."""
        return tensor

    def full_tensors(self, value: Any) -> Any:
        """Gather the whole of every tensor in a nested structure. It is a collective."""
        return value

    def placed_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        """Copy a stored tensor into the layout of `parameter`: its strides, or its shard."""
        if whole.shape != parameter.shape or whole.is_sparse:
            return whole.clone()
        # Fused CPU optimizers go silently wrong on state whose strides are not the parameter's.
        return torch.empty_like(parameter, dtype=whole.dtype).copy_(whole)


def create_runtime(placement: Placement, ranks: Ranks, options: RuntimeOptions) -> Runtime:
    """Return this rank's runtime. For DDP and FSDP, `ranks` must be a `ProcessGroup`."""
    return runtime_class(placement, options)(placement, ranks, options)


def runtime_class(placement: Placement, options: RuntimeOptions) -> type[Runtime]:
    if placement.strategy == "none":
        return Runtime
    # These modules import this one, and also Lightning, which takes seconds.
    from app.core.distributed.fabric import DDPRuntime, FSDPRuntime
    from app.core.distributed.fsdp.exact import ExactFSDPRuntime

    if placement.strategy == "ddp":
        return DDPRuntime
    return ExactFSDPRuntime if options.exact else FSDPRuntime
