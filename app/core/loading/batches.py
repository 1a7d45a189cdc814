"""Which samples each rank runs in each pass: a function of position, and of nothing else."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from app.core.distributed.ranks import Ranks
from app.core.nested import map_tensors
from app.core.seeding import derive, generator


@dataclass(frozen=True)
class Samples:
    indices: NDArray[np.int64]
    seeds: NDArray[np.int64]  # one each, for augmentation
    items: list[Any] | None = None  # the samples themselves, where they cannot be read by index

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, span: slice) -> "Samples":
        return Samples(self.indices[span], self.seeds[span], self.items and self.items[span])

    def chosen(self, numbers: list[int]) -> "Samples":
        items = self.items and [self.items[number] for number in numbers]
        return Samples(self.indices[numbers], self.seeds[numbers], items)


class GlobalBatch(Protocol):
    """Its samples need not be known until a slice is taken."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Samples: ...


@dataclass(frozen=True)
class MicroBatch:
    samples: Samples
    index: int  # its number among the micro-batches of its global batch
    seed: int  # for collation and dropout
    # A filler repeats a micro-batch and counts for nothing. It keeps a rank with fewer
    # micro-batches than the others in step with their communication.
    is_padding: bool


@dataclass
class LocalBatch:
    """One rank's part of a global batch. Iterating gives each micro-batch with its inputs."""

    micro_batches: list[MicroBatch]
    global_size: int  # samples over all ranks
    global_micro_batches: int
    seed: int  # for what sees the global batch
    inputs: Iterable[Any] = ()  # a `Loader` fills this in, and reads them as they are taken

    def __iter__(self) -> Iterator[tuple[MicroBatch, Any]]:
        return zip(self.micro_batches, self.inputs, strict=True)

    def largest_micro_batch(self) -> int:
        return max(len(micro_batch.samples) for micro_batch in self.micro_batches)


@dataclass
class HeldInputs:
    """For several rounds of passes. Each gets copies, since a task may change its batch."""

    inputs: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return (map_tensors(torch.clone, each) for each in self.inputs)


def micro_batch_indices(rank: int, world_size: int, count: int, in_turn: bool = False) -> range:
    """Which of `count` micro-batches a rank runs. Rank 0 has the first, and no rank has more."""
    if in_turn:
        return range(rank, count, world_size)
    return range(part_start(rank, world_size, count), part_start(rank + 1, world_size, count))


def split_batch(
    samples: GlobalBatch, micro_batch_size: int, ranks: Ranks, seed: int, evenly: bool = True
) -> LocalBatch:
    count = math.ceil(len(samples) / micro_batch_size)
    if evenly:
        return split_evenly(samples, count, ranks, seed)
    return split_at(samples, range(0, len(samples), micro_batch_size), ranks, seed)


def split_evenly(
    samples: GlobalBatch, count: int, ranks: Ranks, seed: int, in_turn: bool = False
) -> LocalBatch:
    """A remainder of one sample would crash batch norm."""
    start_of = partial(part_start, parts=count, length=len(samples))
    return _split(samples, count, start_of, ranks, seed, in_turn)


def split_at(samples: GlobalBatch, starts: Iterable[int], ranks: Ranks, seed: int) -> LocalBatch:
    bounds = [*starts, len(samples)]
    return _split(samples, len(bounds) - 1, bounds.__getitem__, ranks, seed, in_turn=False)


def _split(
    samples: GlobalBatch,
    count: int,
    start_of: Callable[[int], int],
    ranks: Ranks,
    seed: int,
    in_turn: bool,
) -> LocalBatch:
    def micro_batch(index: int) -> MicroBatch:
        part = samples[start_of(index) : start_of(index + 1)]
        return MicroBatch(part, index, derive(seed, index), is_padding=False)

    own = [
        micro_batch(index) for index in micro_batch_indices(ranks.rank, ranks.size, count, in_turn)
    ]
    if len(own) < math.ceil(count / ranks.size):
        # One of the rank's own, so that it opens no other rank's shards.
        own.append(replace(own[-1] if own else micro_batch(0), is_padding=True))
    return LocalBatch(own, len(samples), count, seed)


def part_start(number: int, parts: int, length: int) -> int:
    """Where one of `parts` nearly equal parts of `length` things begins."""
    return (number * length + parts - 1) // parts


def seeded(indices: NDArray[np.int64], seed: int, *position: str | int) -> Samples:
    seeds = torch.randint(2**62, (len(indices),), generator=generator(seed, "samples", *position))
    return Samples(indices, seeds.numpy())
