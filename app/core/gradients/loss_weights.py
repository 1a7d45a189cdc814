"""How much each micro-batch's mean loss counts, so that the gradient is that of one mean.

A pass's weight is its number of samples, or a count that the user gives, such as one of tokens. Its
loss should be multiplied by weight / total weight, but that total is known only after the last pass
of every rank. So the passes divide by an estimate, and the summed gradient is corrected afterwards.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from app.core.distributed.ranks import Ranks
from app.core.loading.batches import LocalBatch, MicroBatch
from app.errors import Refusal


def weight_of(micro_batch: MicroBatch, given: float | None) -> float:
    """Return how much a pass counts: the weight that was given, or else its number of samples."""
    if micro_batch.is_padding:
        return 0
    return len(micro_batch.samples) if given is None else given


class LossWeights:
    """Gives each pass the factor for its loss, and the summed gradient its correction.

    Its state must be checkpointed, since the estimate decides how fp16 rounds.
    """

    def __init__(self, ranks: Ranks, may_skip: bool = False) -> None:
        """With `may_skip`, a pass may give the weight 0 although the others give none."""
        self._ranks, self._may_skip = ranks, may_skip
        self._are_given: bool | None = None  # unknown until the first pass
        self._weight_per_sample: float | None = None  # the estimate
        self.was_partly_skipped = False  # whether the last batch has lost only some of its passes
        self._wait_for_all: Callable[[], Iterable[float]] = list

    @property
    def may_be_zero(self) -> bool:
        """Whether a pass that is not padding may have the weight 0."""
        return self._are_given is not False or self._may_skip

    def begin(self, batch: LocalBatch) -> None:
        self._batch = batch
        self._own_weights: list[float] = []

    def share_of(self, micro_batch: MicroBatch, given: float | None, is_last: bool) -> float:
        """Note a pass's weight, and return its share of the estimated total. It is a collective."""
        weight = weight_of(micro_batch, given)
        self._own_weights.append(weight)
        # The ranks exchange their weights only if these are given, so they must agree on that.
        is_skipped, is_given = self._may_skip and given == 0, given is not None
        if self._are_given is None and not is_skipped:
            self._are_given = is_given if self._may_skip else self._ranks.broadcast(is_given)
        if self._are_given != is_given and not is_skipped:
            raise Refusal(
                "the loss comes with `weight` for some batches only. Give it for every batch, or "
                "for none."
            )
        if self._weight_per_sample is None:
            # Without this estimate, a weight of thousands of tokens would overflow fp16. It comes
            # from the run's first micro-batch, and as a power of two it changes no bits in fp32.
            first = self._ranks.broadcast(weight / len(micro_batch.samples))
            self._weight_per_sample = 2.0 ** round(math.log2(first)) if first else 1.0
        if is_last and self._are_exchanged:
            self._send()
        return weight / (self._batch.global_size * self._weight_per_sample)

    def correction(self, divisor: int) -> float | None:
        """Return the factor for a gradient that is the passes' sum divided by `divisor`.

        It is None if all weights of the batch are 0.
        """
        size = self._batch.global_size
        total = math.fsum(self._wait_for_all()) if self._are_exchanged else size
        self.was_partly_skipped = not self._are_given and total not in (0, size)
        if not total:
            return None
        return divisor * size * (self._weight_per_sample or 1) / total

    def state_dict(self) -> float | None:
        return self._weight_per_sample

    def load_state_dict(self, state: float | None) -> None:
        self._weight_per_sample = state

    @property
    def _are_exchanged(self) -> bool:
        return bool(self._are_given or self._may_skip)

    def _send(self) -> None:
        """Start to exchange the weights, which then travel during the last backward pass."""
        # Each weight has a slot of its own, so that the ranks do not round the sum.
        slots = np.zeros((self._ranks.size, len(self._own_weights)))
        slots[self._ranks.rank] = self._own_weights
        self._wait_for_all = self._ranks.all_reduce_sum_async(slots.reshape(-1))
