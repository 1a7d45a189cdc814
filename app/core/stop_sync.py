"""Telling all ranks at the same step of a reason to stop or save that only some have noticed."""

from collections.abc import Callable
from typing import NamedTuple

from app.core.distributed.ranks import Ranks
from app.core.loading.bad_samples import BadSample


class Flags(NamedTuple):
    """The reasons to stop or save. Each is a number, so that one all-reduce takes their maximum."""

    signal: int  # the number of a signal that a rank has received, or 0
    is_checkpoint_overdue: int
    has_bad_sample: int


class StopSync:
    """Shares each rank's `Flags` with all ranks, once for each gradient.

    The `GradientAccumulator` sends them during the last backward pass, so no rank waits for them.
    A loop reads `flags()` after the step.
    """

    def __init__(
        self,
        ranks: Ranks,
        received_signal: Callable[[], int] = lambda: 0,
        is_checkpoint_overdue: Callable[[], bool] = lambda: False,
    ) -> None:
        self._ranks, self._received_signal = ranks, received_signal
        self._is_checkpoint_overdue = is_checkpoint_overdue
        self._bad_sample: BadSample | None = None
        self._receive: Callable[[], list[int]] = self._own_flags

    def send(self, bad_samples: list[BadSample]) -> None:
        """Start to exchange the flags, given this rank's bad samples. It is a collective."""
        self._bad_sample = bad_samples[0] if bad_samples else None
        self._receive = self._ranks.all_reduce_max_async(self._own_flags)

    def flags(self) -> Flags:
        """Return the highest of each flag over the ranks, as they were last sent."""
        return Flags(*self._receive())

    def raise_if_bad_sample(self) -> None:
        """Raise on all ranks if one could not read a sample. A single rank has raised already."""
        if self._ranks.size > 1 and self.flags().has_bad_sample:
            self._ranks.raise_first(self._bad_sample)

    def _own_flags(self) -> list[int]:
        has_bad_sample = self._bad_sample is not None
        return [self._received_signal(), self._is_checkpoint_overdue(), has_bad_sample]
