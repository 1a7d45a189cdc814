"""The gradient of a whole global batch, from a rank's passes over its micro-batches."""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.batch_norm.side_by_side import PassState, attributes_of_each_pass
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
        self.is_last_pass = self._is_side_by_side = False

    def begin(self, batch: LocalBatch) -> None:
        """Prepare for the passes over this rank's part of a global batch."""
        self._batch, runtime = batch, self._runtime
        # FSDP frees a block's weights after each pass through it, so it runs one pass at a time.
        self.may_run_side_by_side = (
            runtime.batch_norm.needs_side_by_side(batch) and not runtime.shards_weights
        )
        # If the step has a single pass, whose writes are sure to be kept, the buffers need no copy.
        has_other_passes = len(batch.micro_batches) > 1 or self._runtime.ranks.size > 1
        may_weigh_nothing = bool(self._loss_weights and self._loss_weights.may_be_zero)
        self._buffers.begin(has_other_passes or may_weigh_nothing or self._may_be_undone)
        self._runtime.begin_gradient(batch.global_micro_batches)
        if self._loss_weights:
            self._loss_weights.begin(batch)

    def micro_batches(self) -> Generator[tuple[MicroBatch, Any], None, None]:
        """Yield each micro-batch with its inputs. Call `backward` once for each.

        If any rank could not read a sample, all ranks raise `BadSample` after the last one.
        """
        for micro_batch, inputs in self._batch:
            self._begin_pass(micro_batch)
            with (
                self._runtime.no_sync(self._exact_sum is not None or not self.is_last_pass),
                self._runtime.batch_norm.shared(self._batch, micro_batch),
            ):
                yield micro_batch, inputs
        self._stop_sync.raise_if_bad_sample()

    def run_passes(
        self, run_pass: Callable[[MicroBatch, Any], None], states: Iterable[PassState] = ()
    ) -> None:
        """Call `run_pass` with each micro-batch and its inputs, as a loop over them would.

        Unlike a loop, this can run the passes side by side, as `batch_norm=global` needs. Each pass
        then has its own gradients, buffers and random numbers, and its own `states`.
        """
        if not self.may_run_side_by_side:
            with closing(self.micro_batches()) as micro_batches:
                for micro_batch, inputs in micro_batches:
                    run_pass(micro_batch, inputs)
            return

        def begin_and_run(micro_batch: MicroBatch, inputs: Any) -> None:
            self._begin_pass(micro_batch)
            run_pass(micro_batch, inputs)

        own_states = [
            attributes_of_each_pass(self, "_micro_batch", "is_last_pass"),
            PassState(self._take_gradients, self._put_gradients),
            self._buffers.of_each_pass(),
        ]
        self._is_side_by_side = True
        try:
            with self._runtime.no_sync(True):
                self._runtime.batch_norm.run_side_by_side(
                    self._batch, begin_and_run, [*own_states, *states]
                )
        finally:
            self._is_side_by_side = False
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
        batch_norm, is_padding = self._runtime.batch_norm, self._micro_batch.is_padding
        if factor == 0:
            # Samples without a loss still affect the others' through a global batch norm.
            make_backward_add_zeros(loss, [] if is_padding else batch_norm.nodes_behind([loss]))
        else:
            loss = _with_nan_gradient_unless_finite(loss)
        self._runtime.backward(self._runtime.precision.scaler.scale(loss))
        if self._exact_sum:
            self._exact_sum.add(self._micro_batch)
        if not self._is_side_by_side:
            # Only the first micro-batch moves batch norm's statistics. If it counts for nothing,
            # its inputs may be NaN, and then none does. A global norm has seen them anyway.
            is_first = self._micro_batch is self._batch.micro_batches[0]
            counts = factor > 0 or batch_norm.is_global
            self._buffers.end_pass(is_first and counts, self.is_last_pass)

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

    def _begin_pass(self, micro_batch: MicroBatch) -> None:
        self._micro_batch = micro_batch
        self.is_last_pass = micro_batch is self._batch.micro_batches[-1]

    def _take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        taken = [(each, each.grad) for each in self.parameters if each.grad is not None]
        for parameter, _ in taken:
            parameter.grad = None
        return list(taken)

    def _put_gradients(self, taken: list[tuple[Tensor, Tensor]]) -> None:
        for parameter, gradient in taken:
            parameter.grad = gradient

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
