"""The global batches of an `IterableDataset`. An epoch is one pass over it."""

import bisect
import copy
import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from app.core.distributed.base import Runtime
from app.core.loading.bad_samples import BadSample, RefusedSamples
from app.core.loading.batches import Samples
from app.core.loading.order.epochs import steps_in_epoch
from app.core.loading.readers.iterable import DIFFERS_BY_RANK, IterableReader, checksum
from app.core.nested import is_plain
from app.core.optional_methods import can_take
from app.core.system.heartbeat import heartbeat
from app.errors import Refusal

# A point from which reading can resume: a step, and the dataset's `state_dict` before that step's
# batch. The state is None at the start of an epoch.
Bookmark = tuple[int, Any]
# Reading can resume from any earlier bookmark, so a state that is slow to copy is taken less often.
_SHARE_OF_TIME_FOR_BOOKMARKS = 0.01


class _Batch(NamedTuple):
    step: int
    samples: Samples | BadSample
    checksum: int
    bookmark: Bookmark


class IterableEpochs:
    """The epochs of an `IterableDataset`.

    It reads one batch ahead, to know whether a step is the last of its epoch.
    """

    def __init__(
        self,
        reader: IterableReader,
        batch_size: int,
        runtime: Runtime,
        drop_last: bool = False,
        needs_length: bool = True,
    ) -> None:
        """Without `needs_length` the samples are not counted, so the dataset may be endless.

        A run with a given number of steps needs no length.
        """
        self._reader, self._runtime = reader, runtime
        self.batch_size, self._drop_last = batch_size, drop_last
        self.is_counted = reader.stated_length is not None or needs_length
        self.length = reader.length if self.is_counted else sys.maxsize
        self._steps = steps_in_epoch(self.length, batch_size, drop_last)
        self._first_steps = [0]  # the first step of each epoch that has begun
        self._held: deque[_Batch] = deque(maxlen=2)  # the current batch and the one after it
        self._batches: Iterator[_Batch] = iter(())
        self._next_bookmark_at = 0.0

    def first_step(self, epoch: int) -> int:
        """Return an epoch's first step. For a future epoch, predict it from the length."""
        known = len(self._first_steps)
        if epoch < known:
            return self._first_steps[epoch]
        read = self._held[-1].step + 1 if self._held else 0
        return max(self._first_steps[-1] + self._steps, read) + (epoch - known) * self._steps

    def epoch_of(self, step: int) -> int:
        known = len(self._first_steps)
        if step < self.first_step(known):
            return bisect.bisect_right(self._first_steps, step) - 1
        return known + (step - self.first_step(known)) // self._steps

    def rest_of_epoch(self, step: int) -> Iterator[Samples]:
        """Yield the global batches from `step` to the end of its epoch.

        Taking a batch is a collective, which checks that all ranks have read the same samples.
        """
        ranks = self._runtime.ranks
        for number in itertools.count(step):
            batch = self._batch_at(number)
            failure = batch.samples if isinstance(batch.samples, BadSample) else None
            if not ranks.agree([batch.checksum, self.epoch_of(number)]) or failure:
                ranks.raise_first(failure)
                raise Refusal(DIFFERS_BY_RANK.format("train"))
            assert isinstance(batch.samples, Samples)
            is_last = self.epoch_of(number + 1) != self.epoch_of(number)
            yield batch.samples
            if is_last:
                return

    def state_dict(self) -> dict[str, Any]:
        if not self._held:
            return {}
        readable = [batch for batch in self._held if isinstance(batch.samples, Samples)]
        return {
            "first_steps": self._first_steps,
            "step": self._held[0].step,
            "bookmark": self._held[0].bookmark,
            "checksums": {batch.step: batch.checksum for batch in readable},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to the samples at which the run stopped, by the shortest way that finds them.

        Try the dataset's saved state, then reading from the start of the epoch, and then reading
        from the start of the run. The saved checksums tell whether the samples are the same.
        """
        step, notices = state["step"], self._runtime.notices
        epoch_start = max(first for first in state["first_steps"] if first <= step)
        bookmarks: list[Bookmark] = []
        if state["bookmark"][1] is not None:
            bookmarks.append(state["bookmark"])
        bookmarks += [(first, None) for first in dict.fromkeys([epoch_start, 0])]
        for bookmark in bookmarks:
            self._open(bookmark, state["first_steps"])
            self._batch_at(step)
            found = {batch.step: batch.checksum for batch in self._held}
            is_same = state["checksums"].items() <= found.items()
            if not self._runtime.ranks.is_true_on_any(not is_same):
                return
            if bookmark[1] is not None:
                notices.add(
                    "data.train's load_state_dict does not restore the same samples, as happens "
                    "with a shuffle buffer, so the dataset is read forward to where the run stopped"
                )
        notices.warn(
            f"the samples of data.train at step {step + 1} differ from those before the run "
            "stopped: the dataset has changed, or uses a random generator that samerun does not "
            "seed"
        )

    def _open(self, bookmark: Bookmark, first_steps: list[int]) -> None:
        """Start reading from a bookmark, with a newly built dataset."""
        self._reader.reset()
        self._first_steps = [first for first in first_steps if first <= bookmark[0]]
        self._held.clear()
        self._batches = self._read_from(bookmark)
        self._held.append(next(self._batches))

    def _batch_at(self, step: int) -> _Batch:
        """Read up to a step and return its batch, or the earlier batch at which reading failed."""
        if not self._held or step < self._held[0].step:
            self._open((0, None), [0])
        with suppress(StopIteration):
            while self._held[-1].step <= step:
                self._held.append(next(self._batches))
                heartbeat()
        return next((batch for batch in self._held if batch.step == step), self._held[-1])

    def _read_from(self, bookmark: Bookmark) -> Iterator[_Batch]:
        """Yield the batches from a bookmark on, epoch after epoch.

        It ends only after a failure. That is yielded as a batch, and raised when its step is due.
        """
        (step, state), size = bookmark, self.batch_size
        fewest = size if self._drop_last else 1
        # Some datasets begin the next epoch from the loaded state too, so that epoch is checked.
        epoch_to_check = None if state is None else len(self._first_steps)
        try:
            for epoch in itertools.count(len(self._first_steps) - 1):
                position = (step - self._first_steps[epoch]) * size
                one_pass, state = self._reader.begin(epoch, position, copy.deepcopy(state)), None
                items = one_pass.take(size)
                if epoch == epoch_to_check and not self._epoch_begins_with(epoch, items):
                    yield from self._read_forward_to(step)
                    return
                while len(items) >= fewest:
                    indices = np.arange(one_pass.position - len(items), one_pass.position)
                    yield _Batch(step, Samples(indices, indices, items), checksum(items), bookmark)
                    step += 1
                    if len(items) == size:
                        bookmark = self._new_bookmark(step) or bookmark
                    items = one_pass.take(size)
                self._end_epoch(step, one_pass.position)
        except BadSample as failure:
            yield _Batch(step, failure, -1, bookmark)

    def _epoch_begins_with(self, epoch: int, items: list[Any]) -> bool:
        """Tell whether a newly built dataset begins this epoch with these samples."""
        expected = self._reader.fresh_copy().begin(epoch).take(self.batch_size)
        return checksum(items) == checksum(expected)

    def _read_forward_to(self, step: int) -> Iterator[_Batch]:
        """Read again from the start of the run, and yield the batches from `step` on."""
        self._runtime.notices.add(
            "after load_state_dict, data.train starts its next epoch with different samples than a "
            "newly built copy does, so it is read forward from the start of the run"
        )
        self._reader.reset()
        self._first_steps = [0]
        for batch in self._read_from((0, None)):
            heartbeat()
            if batch.step >= step or isinstance(batch.samples, BadSample):
                yield batch

    def _end_epoch(self, step: int, samples: int) -> None:
        """Record that the next epoch begins at `step`, after a pass over this many samples."""
        epoch, steps = len(self._first_steps) - 1, step - self._first_steps[-1]
        if not steps:
            raise RefusedSamples(
                f"data.train has too few samples for a batch: pass {epoch + 1} over it yields "
                f"{samples}. Check where it reads from, and that each iter() starts over."
            )
        self._first_steps.append(step)
        if self.is_counted and steps != self._steps:
            self._runtime.notices.add(
                f"data.train had {self.length:,} samples when the run was planned, but a pass over "
                "it gave a different number; the run keeps its planned number of steps"
            )

    def _new_bookmark(self, step: int) -> Bookmark | None:
        """Return a bookmark for `step`, or None if it is too soon or no state can be saved."""
        dataset, began = self._reader.dataset, time.monotonic()
        saves, loads = (getattr(dataset, name, None) for name in ("state_dict", "load_state_dict"))
        if began < self._next_bookmark_at:
            return None
        self._next_bookmark_at = math.inf  # never try again, unless this try succeeds
        if not (can_take(saves) and can_take(loads, {})):
            return None
        if not is_plain(state := dataset.state_dict()):
            self._runtime.notices.add(
                "data.train's state_dict holds more than tensors and plain values, so it is not "
                "saved; a continued run reads the dataset forward to where it stopped"
            )
            return None
        bookmark = step, copy.deepcopy(state)
        self._next_bookmark_at = began + (time.monotonic() - began) / _SHARE_OF_TIME_FOR_BOOKMARKS
        return bookmark
