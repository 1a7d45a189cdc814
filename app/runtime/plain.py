"""The runtime's interface, which is also its plain-torch form."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from app.config.schema import Config
from app.runtime.notices import Notices
from app.runtime.placement import Placement
from app.runtime.precision import Precision
from app.runtime.ranks import Ranks
from app.runtime.signals import Stop


def rows_of_shard(count: int, shard: int, shards: int) -> range:
    """As `torch.chunk` cuts them, which may leave the last shards none."""
    each = math.ceil(count / shards)
    return range(min(count, shard * each), min(count, (shard + 1) * each))


class Runtime:
    """One device in the calling process. app/runtime/fabric.py has the other forms."""

    # A strategy is left in mid-communication by a pass that fails.
    survives_a_failed_pass = True
    # Whether a rank holds only its rows of the weights, the gradients and the optimizer's state.
    is_sharded = False
    # Likewise, with exact=true. The ranks then take a step's micro-batches in turn.
    is_exactly_sharded = False

    def __init__(self, config: Config, placement: Placement, ranks: Ranks) -> None:
        self.config = config
        self.placement = placement
        self.ranks = ranks
        self.shard_count = 1  # ranks that share one copy of the weights
        self.gradient_divisor = ranks.size  # of the sum that `average_gradients` leaves
        self.device = torch.device("cpu")
        if placement.gpus:
            self.device = torch.device("cuda", placement.gpus[ranks.local_rank])
            torch.cuda.set_device(self.device)
        self.folder: Path | None = None  # the run's, unless this is for a trial
        self.stop = Stop()  # likewise
        self.heartbeat: Callable[[], None] = lambda: None  # tells the watchdog of progress
        self._deferred: list[Callable[[], object]] = []
        self.notices = Notices()
        self.notices.add(*placement.notices)
        self.precision = Precision(config.precision.name, self.device, self.notices)
        if config.cudnn_mode() != config.cudnn.name:
            self.notices.add("exact=true implies cudnn=deterministic")

    def for_dry_run(self) -> "Runtime":
        """For throwaway steps that need this runtime's memory, but talk to no other rank.

        One rank can then run out of memory without hanging the others.
        """
        alone = Ranks()
        alone.local_rank = self.ranks.local_rank
        runtime = self._dry_run_class()(self.config, self.placement, alone)
        # Loss scaling could skip the step that makes the optimizer's state.
        runtime.precision.scaler = torch.amp.GradScaler(self.device.type, enabled=False)
        return runtime

    def _dry_run_class(self) -> type["Runtime"]:
        return Runtime

    def setup(self, module: nn.Module) -> nn.Module:
        """Put a module in place, and return what to call instead of it."""
        module.to(self.device)
        if self.config.channels_last:
            # Module.to(memory_format=...) would raise on the weights of a 3-D convolution.
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return module

    def begin_gradient(self, micro_batches: int) -> None:
        """Before the passes of a batch that has this many over all ranks."""

    def no_sync(self, enabled: bool) -> AbstractContextManager[object]:
        """Around a forward and backward pass. If enabled, its gradient stays on this rank."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def average_gradients(self) -> None:
        """After a step's last pass, leave the mean of the ranks' gradients in `.grad`."""

    def _average_by_hand(self, parameters: list[nn.Parameter]) -> None:
        """For those that the strategy leaves alone. Some ranks may not have used one."""
        used = self.ranks.all_reduce_max([p.grad is not None for p in parameters])
        gradients = []
        for parameter in itertools.compress(parameters, used):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        if gradients:
            torch._foreach_div_(gradients, self.ranks.size)
        for gradient in gradients:
            self.ranks.all_reduce_sum_into(gradient)

    def defer(self, check: Callable[[], object]) -> None:
        """Run a function that reads values from the device, without waiting for them now.

        On a GPU it runs in the next `synchronize`, which comes before anything is scored or saved.
        On a CPU it runs at once.
        """
        if self.device.type == "cuda":
            self._deferred.append(check)
        else:
            check()

    def synchronize(self) -> None:
        """Wait until the device has done all that it was given, and run what was deferred."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        checks, self._deferred = self._deferred, []
        for check in checks:
            check()

    def reshard(self) -> None:
        """After passes with no backward, which leave whole copies of some sharded weights."""

    def whole_weights(self) -> AbstractContextManager[object]:
        """Within, the module has plain parameters, and what is done to them lasts."""
        return nullcontext()

    def is_sharded_by_rows(self, tensor: object) -> bool:
        return False

    def to_local(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a tensor that may be sharded."""
        return tensor

    def own_rows(self, count: int) -> range:
        """Which of a sharded tensor's rows this rank holds."""
        return rows_of_shard(count, self.ranks.rank % self.shard_count, self.shard_count)

    def from_own_rows(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """The sharded tensor of that shape whose `own_rows` have these values, in any shape."""
        return rows.view(*shape)

    def full_tensor(self, tensor: Tensor) -> Tensor:
        """All of a tensor that may be sharded. Every rank must ask."""
        return tensor

    def total_norm(self, tensors: list[Tensor]) -> Tensor:
        """Every rank must ask."""
        return self.full_tensor(torch.nn.utils.get_total_norm(tensors))

    def placed_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        """A stored tensor, laid out for `parameter`: in its strides, or as its shard."""
        if whole.shape != parameter.shape or whole.is_sparse:
            return whole.clone()
        # Fused CPU optimizers go silently wrong on state whose strides are not the parameter's.
        return torch.empty_like(parameter, dtype=whole.dtype).copy_(whole)
