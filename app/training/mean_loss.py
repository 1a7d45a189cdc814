"""A loss that is a mean: how much each micro-batch counts, so that the gradient is that of one.

A pass's loss weight is its number of samples, or the `weight` that its task returns, such as a
count of tokens. Its loss should be multiplied by weight / total weight, but that total is known
only after the last pass of every rank. So the passes divide by an estimate, and the summed gradient
is corrected afterwards.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from app.errors import Refusal
from app.loading.batches import LocalBatch, MicroBatch
from app.monitoring.metrics import PassMetrics
from app.monitoring.observer import Observer
from app.training.model import WrappedModel


class MeanLoss:
    def __init__(self, model: WrappedModel, observer: Observer) -> None:
        self._model, self._observer, self._ranks = model, observer, model.runtime.ranks
        self.task_has_weights: bool | None = None
        self._weight_per_sample: float | None = None  # the estimate
        self._all_weights: Callable[[], Iterable[float]] = list

    def begin(self, batch: LocalBatch) -> None:
        self._batch = batch
        self.passes: list[PassMetrics] = []

    def forward(self, micro_batch: MicroBatch, inputs: Any) -> tuple[Tensor, float]:
        """The pass's loss, and its share of the estimated total weight."""
        output, weight = self._model.forward(micro_batch, inputs)
        self._observer.after_forward()
        if weight:
            self.passes.append(PassMetrics(weight, output.scalars, micro_batch.place))
        # The ranks exchange weights only for a task that has them, so they must agree on that.
        if self.task_has_weights is None:
            self.task_has_weights = self._ranks.broadcast(output.weight is not None)
        if self.task_has_weights != (output.weight is not None):
            raise Refusal("the task returns `weight` for some batches only. Return it for all.")
        if self._weight_per_sample is None:
            # Without it, a weight of thousands of tokens would overflow fp16. It comes from the
            # run's first micro-batch, and as a power of two it changes no bits in fp32.
            first = self._ranks.broadcast(weight / len(micro_batch.samples))
            self._weight_per_sample = 2.0 ** round(math.log2(first)) if first else 1.0
        return output.loss, weight / (self._batch.global_size * self._weight_per_sample)

    def before_last_backward(self) -> None:
        """The ranks' loss weights travel during that pass."""
        if self.task_has_weights:
            # Each weight has a slot of its own, so that the ranks do not round the sum.
            slots = np.zeros(len(self._batch.micro_batches) * self._ranks.size)
            first = len(self._batch.micro_batches) * self._ranks.rank
            slots[first : first + len(self.passes)] = [each.weight for each in self.passes]
            self._all_weights = self._ranks.all_reduce_sum_async(slots)

    def correction(self, divisor: int) -> float | None:
        """The factor for a gradient that is the sum over `divisor`. None if nothing has weight."""
        size = self._batch.global_size
        total = math.fsum(self._all_weights()) if self.task_has_weights else size
        if not total:
            return None
        return divisor * size * (self._weight_per_sample or 1) / total

    def state_dict(self) -> float | None:
        return self._weight_per_sample

    def load_state_dict(self, state: float | None) -> None:
        self._weight_per_sample = state
