"""Reading an `IterableDataset`, as the same sequence of samples on every rank.

The dataset is built and read as if there were no other rank and no worker, so one that shards
itself gives all of its samples.
"""

import copy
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
from app.core.loading.bad_samples import BadSample, RefusedSamples, bad_sample
from app.core.loading.batches import MicroBatch, Samples, with_sample_seeds
from app.core.loading.readers.reader import Reader, one_thread
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_host
from app.errors import Refusal

MAX_COUNTED_SAMPLES = 10**7
_SAMPLES_PER_READ = 64
_SECONDS_BEFORE_WARNING = 5
_CHECKED_SAMPLES = 4
DIFFERS_BY_RANK = (
    "data.{} gives the ranks different samples, and every rank must read the same sequence, from "
    "which samerun takes its share. Do not split it by rank, and draw random numbers only from "
    "torch, np.random, random or a generator with a fixed seed."
)


class DatasetPass:
    """One pass over the dataset. The generators are seeded anew for each sample, by position."""

    def __init__(self, reader: "IterableReader", epoch: int, position: int) -> None:
        self._reader, self._epoch, self.position = reader, epoch, position
        self._samples: Iterator[Any] | None = None

    def take(self, count: int) -> list[Any]:
        """Read the next `count` samples, or fewer at the end of the pass."""
        reader, samples = self._reader, []
        try:
            with reader.ranks.as_single_rank(), one_thread():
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
    """The reader of an `IterableDataset`, where a sample's index is its position in the pass."""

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
        self._warn = warn  # called while the samples are being counted, if that takes long
        self.reads_samples = False
        self.read_ahead = 0  # a checkpoint must hold the current step's position, not a later one
        # With several ranks, the dataset may have seen its rank when it was built, so rebuild it.
        self._is_fresh = ranks.size == 1
        self._pass: DatasetPass | None = None  # for reading by index
        self.reset()
        with ranks.as_single_rank():
            try:
                self.stated_length: int | None = len(self.dataset)
            except (TypeError, NotImplementedError):
                self.stated_length = None

    def reset(self) -> None:
        """Build the dataset again, unless it is still unused.

        A pass may leave any state in the dataset, such as a count of its epochs.
        """
        if not self._is_fresh:
            with self.ranks.as_single_rank():
                self.dataset = self._build_again()
        self._is_fresh, self._pass = True, None

    def fresh_copy(self) -> "IterableReader":
        """Return a copy of this reader, with a dataset that nothing has read yet."""
        other = copy.copy(self)
        other.reset()
        return other

    def begin(self, epoch: int, position: int = 0, state: Any = None) -> DatasetPass:
        """Begin a pass. To begin at a later `position`, give the dataset's `state` there."""
        self._is_fresh = False
        with self.ranks.as_single_rank():
            if set_epoch := optional_method(self.dataset, "set_epoch"):
                set_epoch(epoch)
            if state is not None:
                self.dataset.load_state_dict(state)
        return DatasetPass(self, epoch, position)

    @cached_property
    def length(self) -> int:
        """The number of samples, which is counted if there is no `__len__`. It is a collective."""
        count = self._count() if self.stated_length is None else self.stated_length
        # Do not read `train` here: its ranks are compared at each step, and it may allow only one
        # pass.
        first = [] if self.split == "train" else self.begin(0).take(_CHECKED_SAMPLES)
        if not self.ranks.agree([count, checksum(first)]):
            raise Refusal(DIFFERS_BY_RANK.format(self.split))
        if not count:
            raise Refusal(f"data.{self.split} is empty. Check where it reads from.")
        if not first and self.split != "train":
            raise Refusal(f"data.{self.split} can be read only once. Make each iter() start over.")
        return count

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        samples = micro_batch.samples
        if samples.items is None:
            try:
                items = [self._sample_at(index) for index in samples.indices.tolist()]
            except BadSample as error:
                self._pass = None
                return error
            micro_batch = replace(micro_batch, samples=replace(samples, items=items))
        return super().__getitem__(micro_batch)

    def first_samples(self, count: int) -> Samples:
        self.reset()
        if not (items := self.begin(0).take(count)):
            raise Refusal(f"data.{self.split} is empty. Check where it reads from.")
        return replace(with_sample_seeds(np.arange(len(items)), 0), items=items)

    def _sample_at(self, index: int) -> Any:
        """Return the sample at this index of the first epoch, by reading forward to it."""
        if self._pass is None or index < self._pass.position:
            self._pass = self._begin_fresh_pass()
        while skipped := min(_SAMPLES_PER_READ, index - self._pass.position):
            if not self._pass.take(skipped):
                break
        length = self.stated_length or self.length
        is_last = index == length - 1
        # At the last index, ask for one sample more, to check that the pass really ends there.
        found = self._pass.take(2 if is_last else 1)
        if len(found) != 1:
            amount = "more" if found else self._pass.position
            raise RefusedSamples(
                f"data.{self.split} should have {length} samples, but this pass over it has "
                f"{amount}. Make each iter() start over, and agree with __len__ if there is one."
            )
        return found[0]

    def _begin_fresh_pass(self) -> DatasetPass:
        """Begin a pass, after rebuilding the dataset if its first samples have changed.

        Otherwise a score could depend on earlier validations, such as through a generator that the
        dataset owns.
        """
        if self._checksum_of_fresh_start != self._checksum_of_start():
            self.reset()
        return self.begin(0)

    @cached_property
    def _checksum_of_fresh_start(self) -> int:
        self.reset()
        return self._checksum_of_start()

    def _checksum_of_start(self) -> int:
        return _checksum(self.begin(0).take(_SAMPLES_PER_READ), 0)

    def _count(self) -> int:
        alternative = "set train.max_steps" if self.split == "train" else "make it end sooner"
        self.reset()
        one_pass, warn_at = self.begin(0), time.monotonic() + _SECONDS_BEFORE_WARNING
        while one_pass.take(_SAMPLES_PER_READ):
            if one_pass.position > MAX_COUNTED_SAMPLES:
                raise Refusal(
                    f"data.{self.split} has over {MAX_COUNTED_SAMPLES:,} samples, too many to "
                    f"count. Give it a __len__, or {alternative}."
                )
            if time.monotonic() > warn_at and self.ranks.is_main:
                warn_at = float("inf")
                self._warn(
                    f"reading all of data.{self.split} to count its samples; if it is long or "
                    f"endless, give it a __len__, or {alternative}"
                )
        return one_pass.position


def checksum(samples: list[Any]) -> int:
    """Return a checksum of a few of the samples, which is cheap enough for every step."""
    few = samples[:: max(1, len(samples) // _CHECKED_SAMPLES)] + samples[-1:]
    return _checksum(few, len(samples))


def _checksum(value: Any, so_far: int, levels: int = 2) -> int:
    """Add a value to the checksum `so_far`.

    Objects are followed only `levels` deep, since they may refer to the whole dataset.
    """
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
