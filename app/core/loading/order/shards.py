"""The order for `dataloader.shuffle=shards`, which reads from only a few shards at a time.

An epoch lays the shards end to end in a shuffled order, and cuts that line into streams. A stream
is shuffled within windows of a few shards, and gives the same contiguous part of every batch. The
order is computed piece by piece, so it is never in memory as a whole.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sized
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from app.core.loading.batches import Samples, part_start
from app.core.loading.order.epochs import EqualEpochs
from app.core.seeding import derive, generator
from app.errors import Refusal

Numbers = NDArray[np.int64]
# The samples per shard of a dataset without `shard_sizes`. Changing it changes stored runs' order.
_DEFAULT_SHARD_SIZE = 2**14
# A stream's order is computed this many samples at a time. For a single micro-batch, the overhead
# of NumPy's calls would cost more than the arithmetic.
_CHUNK = 2048
_FEISTEL_ROUNDS = 8


def shard_sizes_of(dataset: Sized) -> Numbers:
    """Return the number of samples in each of the dataset's shards, leaving out empty shards."""
    given, count = getattr(dataset, "shard_sizes", None), len(dataset)
    if given is None:
        return np.diff(np.arange(0, count, _DEFAULT_SHARD_SIZE), append=count)
    sizes = np.asarray(given)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or sizes.min() < 0:
        raise Refusal("data.train's shard_sizes must be a list of counts, one for each shard.")
    if sizes.sum() != count:
        raise Refusal(
            f"data.train's shard_sizes add up to {sizes.sum():,}, but it has {count:,} samples. "
            "Give the number of samples in each shard, in the order of the indices."
        )
    return sizes[sizes > 0].astype(np.int64)


class ShardEpochs(EqualEpochs):
    """Shuffles each epoch so that only a few shards are read at a time."""

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        seed: int,
        streams: int,
        window: int,
        drop_last: bool = False,
    ) -> None:
        """Each of the `streams` is shuffled within `window` shards at a time."""
        super().__init__(len(dataset), batch_size, drop_last)
        sizes = shard_sizes_of(dataset)
        self._order_of = functools.partial(_Order, sizes, batch_size, seed, streams, window)

    def rest_of_epoch(self, step: int) -> Iterator["ShardBatch"]:
        epoch, first = divmod(step, self._steps)
        order = self._order_of(epoch)
        return (ShardBatch(order, number) for number in range(first, self._steps))


@dataclass(frozen=True)
class ShardBatch:
    """A global batch whose indices are computed only for the slices that a rank takes."""

    order: "_Order"
    number: int  # counted from the start of its epoch

    def __len__(self) -> int:
        return self.order.size_of(self.number)

    def __getitem__(self, span: slice) -> Samples:
        order, size = self.order, len(self)
        begin, end, _ = span.indices(size)
        pieces: list[Numbers] = []
        for stream in streams_within(begin, end, order.streams, size):
            start, stop = (part_start(n, order.streams, size) for n in (stream, stream + 1))
            used = self.number * order.share_of(stream)  # samples that earlier batches have taken
            pieces += order.read(
                stream, used + max(begin, start) - start, used + min(end, stop) - start
            )
        return Samples(*np.concatenate(pieces, axis=1))


def streams_within(begin: int, end: int, streams: int, batch_size: int) -> range:
    """Return the streams that supply a batch's samples from position `begin` up to `end`."""
    start_of = functools.partial(part_start, parts=streams, length=batch_size)
    first, last = (bisect.bisect_right(range(streams), n, key=start_of) for n in (begin, end - 1))
    return range(first - 1, last)


class _Order:
    """The order of one epoch.

    A position counts samples along the shuffled line of shards. An index counts them in the
    dataset.
    """

    def __init__(
        self, sizes: Numbers, batch_size: int, seed: int, streams: int, window: int, epoch: int
    ) -> None:
        self.streams, self._window, self._batch_size = streams, window, batch_size
        self._full_batches, self._rest = divmod(int(sizes.sum()), batch_size)
        self._key = np.uint64(derive(seed, "shard windows", epoch))
        self._seed_key = np.uint64(derive(seed, "shard samples", epoch))
        shards = torch.randperm(len(sizes), generator=generator(seed, "shards", epoch))
        # For each shard on the line, the index and the position of its first sample.
        self._first_indices = (np.cumsum(sizes) - sizes)[shards.numpy()]
        self._first_positions = np.concatenate([[0], np.cumsum(sizes[shards.numpy()])])
        # For each stream, the number and the contents of the chunk that was computed last.
        self._chunks: dict[int, tuple[int, Numbers]] = {}

    def size_of(self, batch: int) -> int:
        return self._batch_size if batch < self._full_batches else self._rest

    def share_of(self, stream: int) -> int:
        """Return how many samples the stream supplies to a full batch."""
        start, stop = (part_start(n, self.streams, self._batch_size) for n in (stream, stream + 1))
        return stop - start

    def read(self, stream: int, begin: int, end: int) -> Iterator[Numbers]:
        """Yield a stream's samples from `begin` up to `end`, as arrays of [indices, seeds]."""
        if begin >= end:
            return
        for number in range(begin // _CHUNK, math.ceil(end / _CHUNK)):
            if stream not in self._chunks or self._chunks[stream][0] != number:
                self._chunks[stream] = number, self._chunk(stream, number)
            skipped = number * _CHUNK
            yield self._chunks[stream][1][:, max(0, begin - skipped) : end - skipped]

    def _start_of(self, stream: int) -> int:
        """Return the position at which a stream begins."""
        of_full_batches = self._full_batches * part_start(stream, self.streams, self._batch_size)
        return of_full_batches + part_start(stream, self.streams, self._rest)

    def _shard_at(self, positions: Numbers) -> Numbers:
        return np.searchsorted(self._first_positions, positions, side="right") - 1

    def _chunk(self, stream: int, number: int) -> Numbers:
        """Compute one chunk of a stream, as an array of [indices, seeds]."""
        start, stop = self._start_of(stream), self._start_of(stream + 1)
        positions = np.arange(start + number * _CHUNK, min(start + (number + 1) * _CHUNK, stop))
        # Find each position's window, which is made of whole shards except at the stream's ends.
        shards = self._shard_at(positions)
        shards -= (shards - self._shard_at(np.array([start]))) % self._window
        low = np.maximum(start, self._first_positions[shards])
        high = np.minimum(stop, self._first_positions.take(shards + self._window, mode="clip"))
        keys = _splitmix64(low.astype(np.uint64) ^ self._key)
        positions = low + shuffled(positions - low, high - low, keys)
        shards = self._shard_at(positions)
        indices = self._first_indices[shards] + positions - self._first_positions[shards]
        seeds = _splitmix64(indices.astype(np.uint64) ^ self._seed_key) >> np.uint64(2)
        return np.stack([indices, seeds.astype(np.int64)])


def shuffled(numbers: Numbers, counts: Numbers, keys: NDArray[np.uint64]) -> Numbers:
    """Map each number through the permutation of `range(count)` that its key selects.

    A Feistel network permutes the numbers of an even count of bits, and is applied again to those
    that land past `count`. No table is needed, so a window may hold a billion samples.
    """
    half_bits = ((np.frexp(counts - 1)[1] + 1) // 2).clip(min=2).astype(np.uint64)
    result, pending = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(pending):
        bits, key = half_bits[pending], keys[pending]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = result[pending] >> bits, result[pending] & mask
        for _ in range(_FEISTEL_ROUNDS):
            key = _splitmix64(key)
            left, right = right, left ^ (_splitmix64(right ^ key) & mask)
        result[pending] = (left << bits) | right
        pending = pending[result[pending].astype(np.int64) >= counts[pending]]
    return result.astype(np.int64)


def _splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each value with SplitMix64 (Steele, Lea and Flood 2014)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
