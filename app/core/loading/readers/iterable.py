"""An `IterableDataset`, read as one sequence by every rank.

It is built and read as if there were no other rank and no worker, so one that shards itself gives
all of its samples.
"""

import copy
import itertools
import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from app.core.distributed.ranks import Ranks
from app.core.fingerprints import tensor_bytes
from app.core.loading.bad_samples import BadSample, bad_sample
from app.core.loading.batches import MicroBatch
from app.core.loading.readers.reader import Reader, one_thread
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_host
from app.errors import Refusal

MOST_COUNTED = 10**7
_COUNTED_AT_ONCE = 64
_SECONDS_OF_SILENCE = 5
_CHECKED_SAMPLES = 4
DIFFERS_BY_RANK = (
    "data.{} gives the ranks different samples, and every rank must read the same sequence, from "
    "which samerun takes its share. Do not split it by rank, and draw random numbers only from "
    "torch, np.random, random or a generator with a fixed seed."
)


class Pass:
    """Once through the dataset."""

    def __init__(self, reader: "IterableReader", epoch: int, position: int) -> None:
        self._reader, self._epoch, self.position = reader, epoch, position
        self._samples: Iterator[Any] | None = None

    def take(self, count: int) -> list[Any]:
        """Fewer at its end."""
        reader, samples = self._reader, []
        try:
            with reader.ranks.hidden(), one_thread():
                for _ in range(count):
                    seed_host(
                        derive(reader.seed, "iterable", reader.split, self._epoch, self.position)
                    )
                    if self._samples is None:
                        self._samples = iter(reader.dataset)
                    samples.append(next(self._samples))
                    self.position += 1
        except StopIteration:
            self._samples = iter(())  # an iterator of the user's own might begin again
        except Exception as error:
            raise bad_sample(error, reader.split, [self.position]) from None
        return samples


class IterableReader(Reader):
    """A sample's index is its position in the pass."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] | None,
        split: str,
        seed: int,
        ranks: Ranks,
        build_again: Callable[[], Any],
        warn: Callable[[str], object],
    ) -> None:
        super().__init__(dataset, collate, split)
        self.seed, self.ranks, self._build_again = seed, ranks, build_again
        self._warn = warn  # it is told at once if counting the samples takes long
        self.read_ahead = 0  # a checkpoint holds the place of the step, and of no later one
        self._is_as_built = ranks.size == 1  # or else it may have seen its rank
        self._pass: Pass | None = None  # for reading by index
        self.renew()
        with ranks.hidden():
            try:
                self.stated_length: int | None = len(self.dataset)
            except (TypeError, NotImplementedError):
                self.stated_length = None

    def reads_samples(self) -> bool:
        return False

    def renew(self) -> None:
        """A pass may leave anything in the dataset, such as a count of its epochs."""
        if not self._is_as_built:
            with self.ranks.hidden():
                self.dataset = self._build_again()
        self._is_as_built, self._pass = True, None

    def another(self) -> "IterableReader":
        """With a dataset that nothing has read yet."""
        other = copy.copy(self)
        other.renew()
        return other

    def begin(self, epoch: int, position: int = 0, state: Any = None) -> Pass:
        """`state` is the dataset's own at that position."""
        self._is_as_built = False
        with self.ranks.hidden():
            if set_epoch := optional_method(self.dataset, "set_epoch"):
                set_epoch(epoch)
            if state is not None:
                self.dataset.load_state_dict(state)
        return Pass(self, epoch, position)

    @cached_property
    def length(self) -> int:
        """Counted, unless the dataset states it. Every rank must ask."""
        count = self._count() if self.stated_length is None else self.stated_length
        # Training compares the ranks at each step, and may need only one pass.
        first = [] if self.split == "train" else self.begin(0).take(_CHECKED_SAMPLES)
        if not self.ranks.agree([count, checksum(first)]):
            raise Refusal(DIFFERS_BY_RANK.format(self.split))
        if not count:
            raise Refusal(f"data.{self.split} is empty. Check where it reads from.")
        if not first and self.split != "train":
            raise Refusal(f"data.{self.split} can be read only once. Make each iter() begin anew.")
        return count

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        samples = micro_batch.samples
        if samples.items is None:
            try:
                items = [self._at(index) for index in samples.indices.tolist()]
            except BadSample as error:
                self._pass = None
                return error
            micro_batch = replace(micro_batch, samples=replace(samples, items=items))
        return super().__getitem__(micro_batch)

    def first_samples(self, count: int) -> list[Any]:
        self.renew()
        if not (samples := self.begin(0).take(count)):
            raise Refusal(f"data.{self.split} is empty. Check where it reads from.")
        return samples

    def _at(self, index: int) -> Any:
        """Of the first epoch, by reading forward."""
        if self._pass is None or index < self._pass.position:
            self._pass = self._begin_as_built()
        while skipped := min(_COUNTED_AT_ONCE, index - self._pass.position):
            if not self._pass.take(skipped):
                break
        length = self.stated_length or self.length
        is_last = index == length - 1
        if len(found := self._pass.take(1 + is_last)) != 1:
            amount = "more" if found else self._pass.position
            problem = f"it had {length} samples, and has {amount} in this pass"
            fix = "Make each iter() begin anew, and give as many samples as any __len__ says."
            raise bad_sample(Refusal(f"{problem}. {fix}"), self.split, [index])
        return found[0]

    def _begin_as_built(self) -> Pass:
        """Lest a score follow the validations before it, as by a generator of the dataset's own."""
        if self._start_as_built != self._checksum_of_start():
            self.renew()
        return self.begin(0)

    @cached_property
    def _start_as_built(self) -> int:
        self.renew()
        return self._checksum_of_start()

    def _checksum_of_start(self) -> int:
        return _checksum(self.begin(0).take(_COUNTED_AT_ONCE), 0)

    def _count(self) -> int:
        way_out = "set train.max_steps" if self.split == "train" else "make it end sooner"
        self.renew()
        whole, told_at = self.begin(0), time.monotonic() + _SECONDS_OF_SILENCE
        for _ in itertools.takewhile(len, map(whole.take, itertools.repeat(_COUNTED_AT_ONCE))):
            if whole.position > MOST_COUNTED:
                raise Refusal(
                    f"data.{self.split} has over {MOST_COUNTED:,} samples, too many to count. Give "
                    f"it a __len__, or {way_out}."
                )
            if time.monotonic() > told_at and self.ranks.is_main:
                told_at = float("inf")
                self._warn(
                    f"reading all of data.{self.split} to count its samples; if it is long or "
                    f"endless, give it a __len__, or {way_out}"
                )
        return whole.position


def checksum(samples: list[Any]) -> int:
    """Of a few of them, cheaply enough for every step."""
    few = samples[:: max(1, len(samples) // _CHECKED_SAMPLES)] + samples[-1:]
    return _checksum(few, len(samples))


def _checksum(value: Any, so_far: int, levels: int = 2) -> int:
    """`levels` of objects are looked into. Beyond those may lie the whole dataset."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            so_far = _checksum(part, so_far, levels)
        return so_far
    if isinstance(value, Tensor):
        return zlib.crc32(tensor_bytes(value), so_far)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # whose bytes are addresses
        return _checksum(value.tolist(), so_far, levels)
    if callable(value):
        return so_far
    if hasattr(value, "tobytes"):  # NumPy's arrays and Pillow's images
        return zlib.crc32(value.tobytes(), so_far)
    if isinstance(value, str | bytes | int | float | os.PathLike):
        return zlib.crc32(value if isinstance(value, bytes) else repr(value).encode(), so_far)
    return _checksum(object.__getstate__(value), so_far, levels - 1) if levels else so_far
