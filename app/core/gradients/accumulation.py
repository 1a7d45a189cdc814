"""The gradient of a whole global batch, from a rank's passes over its micro-batches."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.distributed.base import Runtime
from app.core.gradients.autograd import make_backward_add_zeros
from app.core.gradients.buffers import BufferSync
from app.core.gradients.clipping import scale_gradients
from app.core.gradients.exact_sum import ExactSum
from app.core.gradients.loss_weights import LossWeights
from app.core.loading.batches import LocalBatch, MicroBatch
from app.core.stop_sync import StopSync


class GradientAccumulator:
    """Leaves in `.grad` what one pass over the whole global batch would, on any number of ranks.

    Every rank makes the same calls:

        accumulator.begin(batch)
        for micro_batch, (inputs, labels) in accumulator.micro_batches():
            with runtime.seeded_autocast(micro_batch.seed):
                loss = cross_entropy(model(inputs), labels)
            accumulator.backward(loss)
        if accumulator.reduce():
            accumulator.unscale()
            runtime.step_optimizer(optimizer)

    In fp16, the loop must also skip a gradient that is not finite, and update the GradScaler.
    """

    def __init__(
        self,
        runtime: Runtime,
        parameters: Iterable[nn.Parameter],
        buffers: BufferSync,
        loss_weights: LossWeights | None,
        optimizers: Iterable[Optimizer] = (),
        stop_sync: StopSync | None = None,
        may_be_undone: bool = False,
    ) -> None:
        """Accumulate the gradients of `parameters`, which the `optimizers` will use.

        With `loss_weights`, each loss is a mean over its micro-batch. Without, the losses are added
        up. `may_be_undone` must be set if `undo_buffer_writes` will be called. Give a `stop_sync`
        if the loop wants to read its flags.
        """
        self.parameters = list(parameters)
        self._runtime, self._buffers, self._loss_weights = runtime, buffers, loss_weights
        self._stop_sync, self._may_be_undone = stop_sync or StopSync(runtime.ranks), may_be_undone
        # `GradScaler.unscale_` reads only this attribute of an optimizer. It treats all gradients
        # as it does the first, so scalars, which FSDP does not shard, go last.
        self.param_groups = [{"params": sorted(self.parameters, key=lambda p: p.ndim == 0)}]
        # By default, autograd adds up a rank's passes, and the strategy averages over the ranks.
        self._exact_sum: ExactSum | None = None
        if runtime.needs_tree_sum:
            self._exact_sum = ExactSum(runtime, self.parameters, optimizers)
        self.is_last_pass = False

    def begin(self, batch: LocalBatch) -> None:
        """Prepare for the passes over this rank's part of a global batch."""
        self._batch = batch
        # If the step has a single pass, whose writes are sure to be kept, the buffers need no copy.
        has_other_passes = len(batch.micro_batches) > 1 or self._runtime.ranks.size > 1
        may_weigh_nothing = bool(self._loss_weights and self._loss_weights.may_be_zero)
        self._buffers.begin(has_other_passes or may_weigh_nothing or self._may_be_undone)
        self._runtime.begin_gradient(batch.global_micro_batches)
        if self._loss_weights:
            self._loss_weights.begin(batch)

    def micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        """Yield each micro-batch with its inputs. Call `backward` once for each.

        If any rank could not read a sample, all ranks raise `BadSample` after the last one.
        """
        for number, (micro_batch, inputs) in enumerate(self._batch, 1):
            self._micro_batch, self._is_first_pass = micro_batch, number == 1
            self.is_last_pass = number == len(self._batch.micro_batches)
            with self._runtime.no_sync(self._exact_sum is not None or not self.is_last_pass):
                yield micro_batch, inputs
        self._stop_sync.raise_if_bad_sample()

    def backward(self, loss: Tensor, weight: float | None = None) -> None:
        """Add the gradient of the current micro-batch's loss.

        `weight` is what the loss is a mean over, such as a count of tokens. By default it is the
        number of samples. Where losses are added up, it is a factor for this one.
        """
        if self.is_last_pass:
            self._stop_sync.send(self._batch.bad_samples)
        factor = self._factor_for(weight)
        if factor != 1:
            loss = loss.float() * factor
        if factor == 0:
            make_backward_add_zeros(loss)
        else:
            loss = _with_nan_gradient_unless_finite(loss)
        self._runtime.backward(self._runtime.precision.scaler.scale(loss))
        if self._exact_sum:
            self._exact_sum.add(self._micro_batch)
        # Only the first micro-batch moves batch norm's statistics. If it counts for nothing, its
        # inputs may be NaN, and then none does.
        self._buffers.end_pass(self._is_first_pass and factor > 0, self.is_last_pass)

    def reduce(self) -> bool:
        """Complete the gradient over the ranks, and give all of them rank 0's buffers.

        The result is False if all loss weights of the batch are 0. Then do not step the optimizer.
        """
        self._buffers.broadcast()
        if self._exact_sum:
            self._exact_sum.reduce(self._batch)
            divisor = 1
        else:
            self._runtime.average_gradients()
            divisor = self._runtime.gradient_divisor
        correction = self._loss_weights.correction(divisor) if self._loss_weights else divisor
        if correction is None:
            return False
        if correction != 1:
            scale_gradients(self.parameters, correction, self._runtime)
        return True

    def unscale(self) -> None:
        """Divide the reduced gradient by the GradScaler's scale. It does nothing except in fp16."""
        self._runtime.precision.scaler.unscale_(self)  # type: ignore[arg-type]

    def undo_buffer_writes(self, when: bool | Tensor = True) -> None:
        """Put the buffers back as they were at `begin`. `when` may be a flag on the GPU."""
        self._buffers.roll_back(when)

    def _factor_for(self, weight: float | None) -> float:
        if self._loss_weights:
            return self._loss_weights.share_of(self._micro_batch, weight, self.is_last_pass)
        if self._micro_batch.is_padding:
            return 0
        return 1 if weight is None else weight


def _with_nan_gradient_unless_finite(loss: Tensor) -> Tensor:
    """Make the gradient NaN if the loss is not finite, which is how the other ranks learn of it."""
    if torch.is_anomaly_enabled() or (loss.is_cpu and math.isfinite(loss.item())):
        return loss
    return loss * (loss.detach() * 0 + 1)
