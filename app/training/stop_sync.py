"""Telling all ranks at the same step of a reason to stop or save that only some have noticed."""

from collections.abc import Callable
from typing import NamedTuple

from app.core.distributed.ranks import Ranks
from app.launch.stopping import Stop
from app.training.data.data_loaders import DataLoaders


class Flags(NamedTuple):
    signal: int  # the number of a signal that a rank has received, or 0
    is_checkpoint_overdue: int
    has_bad_sample: int


class StopSync:
    """Shares each rank's `Flags` with all ranks, once for each gradient.

    The all-reduce overlaps with the last backward pass, so no rank waits for it.
    """

    def __init__(
        self,
        ranks: Ranks,
        loaders: DataLoaders,
        stop: Stop,
        is_checkpoint_overdue: Callable[[], bool] = lambda: False,
    ) -> None:
        self._ranks, self._loaders, self.stop = ranks, loaders, stop
        self._is_checkpoint_overdue = is_checkpoint_overdue
        self._receive: Callable[[], list[int]] = self._own_flags

    def send(self) -> None:
        """Start to exchange the flags. It is a collective."""
        self._receive = self._ranks.all_reduce_max_async(self._own_flags)

    def flags(self) -> Flags:
        """Return the highest of each flag over the ranks, as they were last sent."""
        return Flags(*self._receive())

    def raise_bad_sample(self) -> None:
        """Raise on all ranks if one could not read a sample. A single rank has raised already."""
        if self._ranks.size > 1 and self.flags().has_bad_sample:
            self._ranks.raise_first(self._loaders.train.failure)

    def _own_flags(self) -> list[int]:
        has_bad_sample = self._loaders.train.failure is not None
        return [self.stop.signal, self._is_checkpoint_overdue(), has_bad_sample]
