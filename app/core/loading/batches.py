"""Splitting a global batch into micro-batches, and assigning those to the ranks.

The split depends only on the samples' positions in the batch, never on their contents.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from app.core.distributed.ranks import Ranks
from app.core.loading.bad_samples import BadSample
from app.core.nested import map_tensors
from app.core.seeding import derive, generator


@dataclass(frozen=True)
class Samples:
    """The indices of some samples in their dataset, with a seed for each."""

    indices: NDArray[np.int64]
    seeds: NDArray[np.int64]  # one each, for augmentation
    items: list[Any] | None = None  # the samples themselves, where they cannot be read by index

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, span: slice) -> "Samples":
        return Samples(self.indices[span], self.seeds[span], self.items and self.items[span])

    def select(self, positions: list[int]) -> "Samples":
        """Return the samples at these positions."""
        items = self.items and [self.items[position] for position in positions]
        return Samples(self.indices[positions], self.seeds[positions], items)


class GlobalBatch(Protocol):
    """The samples of one step over all ranks. They need not be computed until a slice is taken."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Samples: ...


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass on one rank."""

    samples: Samples
    index: int  # its number among the micro-batches of its global batch
    seed: int  # for collation and dropout
    # Padding repeats another micro-batch and adds nothing to the result. It lets a rank with fewer
    # micro-batches than the others take part in all of their collectives.
    is_padding: bool


@dataclass
class LocalBatch:
    """One rank's part of a global batch. Iterating gives each micro-batch with its inputs."""

    micro_batches: list[MicroBatch]
    global_size: int  # samples over all ranks
    global_micro_batches: int
    seed: int  # for code that runs once on the whole global batch
    inputs: Iterable[Any] = ()  # a `Loader` fills this in, and reads them as they are taken
    # The errors of inputs that could not be read, which the other ranks do not know of yet.
    bad_samples: list[BadSample] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[MicroBatch, Any]]:
        return zip(self.micro_batches, self.inputs, strict=True)

    def largest_micro_batch(self) -> int:
        return max(len(micro_batch.samples) for micro_batch in self.micro_batches)


@dataclass
class HeldInputs:
    """Inputs that stay in memory, so that a batch can be run several times.

    Each iteration yields copies, since a task may change its batch in place.
    """

    inputs: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return (map_tensors(torch.clone, each) for each in self.inputs)


def micro_batch_indices(rank: int, world_size: int, count: int, interleaved: bool = False) -> range:
    """Return which of `count` micro-batches a rank runs.

    Each rank gets a contiguous range, or with `interleaved` every `world_size`-th micro-batch. Rank
    0 gets the first one, and no rank gets more than rank 0.
    """
    if interleaved:
        return range(rank, count, world_size)
    return range(part_start(rank, world_size, count), part_start(rank + 1, world_size, count))


def split_batch(
    samples: GlobalBatch, micro_batch_size: int, ranks: Ranks, seed: int, evenly: bool = True
) -> LocalBatch:
    """Split a global batch into micro-batches of at most this size, and return this rank's.

    With `evenly` their sizes are nearly equal. Otherwise all but the last have the full size.
    """
    count = math.ceil(len(samples) / micro_batch_size)
    if evenly:
        return split_evenly(samples, count, ranks, seed)
    return split_at(samples, range(0, len(samples), micro_batch_size), ranks, seed)


def split_evenly(
    samples: GlobalBatch, count: int, ranks: Ranks, seed: int, interleaved: bool = False
) -> LocalBatch:
    """Split a global batch into `count` nearly equal micro-batches, and return this rank's.

    Full micro-batches and a remainder could leave a single sample, which would crash batch norm.
    """
    start_of = partial(part_start, parts=count, length=len(samples))
    return _split(samples, count, start_of, ranks, seed, interleaved)


def split_at(samples: GlobalBatch, starts: Iterable[int], ranks: Ranks, seed: int) -> LocalBatch:
    """Split a global batch into micro-batches that begin at `starts`, and return this rank's."""
    bounds = [*starts, len(samples)]
    return _split(samples, len(bounds) - 1, bounds.__getitem__, ranks, seed, interleaved=False)


def _split(
    samples: GlobalBatch,
    count: int,
    start_of: Callable[[int], int],
    ranks: Ranks,
    seed: int,
    interleaved: bool,
) -> LocalBatch:
    def micro_batch(index: int) -> MicroBatch:
        part = samples[start_of(index) : start_of(index + 1)]
        return MicroBatch(part, index, derive(seed, index), is_padding=False)

    own = [
        micro_batch(index)
        for index in micro_batch_indices(ranks.rank, ranks.size, count, interleaved)
    ]
    if len(own) < math.ceil(count / ranks.size):
        # Pad with one of the rank's own micro-batches, so that it opens no other rank's shards.
        own.append(replace(own[-1] if own else micro_batch(0), is_padding=True))
    return LocalBatch(own, len(samples), count, seed)


def part_start(number: int, parts: int, length: int) -> int:
    """Return where part `number` begins, if `length` items are cut into nearly equal `parts`."""
    return (number * length + parts - 1) // parts


def with_sample_seeds(indices: NDArray[np.int64], seed: int, *position: str | int) -> Samples:
    """Give each index a seed, drawn from `seed` and a `position` such as the split and epoch."""
    seeds = torch.randint(2**62, (len(indices),), generator=generator(seed, "samples", *position))
    return Samples(indices, seeds.numpy())
