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


class GradientAccumulator:
    """Leaves in `.grad` what one pass over the whole global batch would, on any number of ranks.

    Every rank makes the same calls:

        accumulator.begin(batch)
        for micro_batch, (inputs, labels) in accumulator.micro_batches():
            seed_all(micro_batch.seed, runtime.device)
            accumulator.backward(cross_entropy(model(inputs), labels))
        if accumulator.reduce():
            optimizer.step()
    """

    def __init__(
        self,
        runtime: Runtime,
        parameters: Iterable[nn.Parameter],
        buffers: BufferSync,
        loss_weights: LossWeights | None,
        optimizers: Iterable[Optimizer] = (),
        may_be_undone: bool = False,
    ) -> None:
        """Accumulate the gradients of `parameters`, which the `optimizers` will use.

        With `loss_weights`, each loss is a mean over its micro-batch. Without, the losses are added
        up. `may_be_undone` must be set if `undo_buffer_writes` will be called.
        """
        self.parameters = list(parameters)
        self._runtime, self._buffers, self._loss_weights = runtime, buffers, loss_weights
        self._may_be_undone = may_be_undone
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
        """Yield each micro-batch with its inputs. Call `backward` once for each."""
        for number, (micro_batch, inputs) in enumerate(self._batch, 1):
            self._micro_batch, self._is_first_pass = micro_batch, number == 1
            self.is_last_pass = number == len(self._batch.micro_batches)
            with self._runtime.no_sync(self._exact_sum is not None or not self.is_last_pass):
                yield micro_batch, inputs

    def backward(self, loss: Tensor, weight: float | None = None) -> None:
        """Add the gradient of the current micro-batch's loss.

        `weight` is what the loss is a mean over, such as a count of tokens. By default it is the
        number of samples. Where losses are added up, it is a factor for this one.
        """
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

        In fp16 it is still multiplied by the GradScaler's scale. The result is False if no sample
        of the batch counts, and there must then be no update.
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
