"""The order of the training samples in each epoch, cut into the global batch of each step."""

import bisect
import itertools
import zlib
from collections.abc import Callable, Iterator, Sized
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from app.core.loading.batches import GlobalBatch, Samples, with_sample_seeds
from app.core.notices import Notices
from app.core.seeding import derive, generator, seed_host
from app.core.system.machine import free_bytes
from app.errors import Refusal

Sampler = Callable[[Sized, int, torch.Generator], Any]
_BYTES_PER_SAMPLE = 16  # an order holds an index and a seed for each sample


class Epochs(Protocol):
    """An order of the training samples: it maps each step to its epoch and its global batch."""

    length: int  # the number of samples in the first epoch
    batch_size: int  # the size of its largest batch

    def first_step(self, epoch: int) -> int: ...

    def epoch_of(self, step: int) -> int: ...

    def rest_of_epoch(self, step: int) -> Iterator[GlobalBatch]:
        """Yield the global batches from `step` to the end of its epoch."""


def steps_in_epoch(length: int, batch_size: int, drop_last: bool) -> int:
    """Return the number of steps in an epoch of `length` samples."""
    steps, rest = divmod(length, batch_size)
    if not steps and drop_last:
        raise Refusal(
            f"dataloader.drop_last=true leaves no batch, since {length} samples do not fill a "
            f"batch of {batch_size}. Lower dataloader.batch_size."
        )
    return steps + bool(rest and not drop_last)


class EqualEpochs:
    """The base class for epochs that all have the same length and the same batch size."""

    def __init__(self, length: int, batch_size: int, drop_last: bool) -> None:
        self.length, self.batch_size = length, batch_size
        self._steps = steps_in_epoch(length, batch_size, drop_last)

    def first_step(self, epoch: int) -> int:
        return epoch * self._steps

    def epoch_of(self, step: int) -> int:
        return step // self._steps


class ListedEpochs(EqualEpochs):
    """Epochs whose order is held in memory, as an array of all the indices."""

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        seed: int,
        notices: Notices,
        drop_last: bool = False,
        shuffle: bool = True,
        sampler: Sampler | None = None,
    ) -> None:
        self._dataset, self._seed, self._shuffle, self._sampler = dataset, seed, shuffle, sampler
        self._notices = notices
        self._checksums: dict[int, int] = {}  # of each epoch's order
        length = len(dataset) if sampler is None else len(self._indices(0))
        super().__init__(length, batch_size, drop_last)

    def require_memory(self) -> None:
        """Refuse a dataset whose order would not fit into the memory that is free."""
        if (needed := self.length * _BYTES_PER_SAMPLE) > free_bytes():
            raise Refusal(
                f"listing the order of {self.length:,} samples needs {needed / 2**30:,.0f} GiB of "
                "memory, more than is free. Use dataloader.shuffle=shards, which needs no such "
                "list."
            )

    def rest_of_epoch(self, step: int) -> Iterator[Samples]:
        epoch, first = divmod(step, self._steps)
        order = with_sample_seeds(self._indices(epoch), self._seed, "train", epoch)
        if len(order) != self.length:
            raise Refusal(
                f"the sampler gave {self.length} indices for epoch 0, but {len(order)} for epoch "
                f"{epoch}. Make it give one length for all epochs, or use a data.batch_sampler."
            )
        for number in range(first, self._steps):
            yield order[number * self.batch_size : (number + 1) * self.batch_size]

    def _indices(self, epoch: int) -> NDArray[np.int64]:
        count, seed = len(self._dataset), self._seed
        if not self._shuffle and self._sampler is None:
            return np.arange(count)
        if self._sampler is None:
            return torch.randperm(count, generator=generator(seed, "order", epoch)).numpy()
        drawn = _call_sampler(self._sampler, self._dataset, seed, epoch)
        indices = _checked_indices(drawn, count, "the sampler must return", f"for epoch {epoch}")
        if not _is_same_as_before(self._checksums, epoch, [indices]):
            self._notices.warn(
                "data.sampler gives a different order when it is asked again for the same epoch, "
                "so a continued run would differ; make it depend only on its arguments"
            )
        return indices


class BatchSamplerEpochs:
    """Epochs whose batches come from `data.batch_sampler`.

    Their lengths may differ, so the sampler is called for each epoch to count its steps.
    """

    def __init__(self, dataset: Sized, batch_sampler: Sampler, seed: int) -> None:
        self._dataset, self._batch_sampler, self._seed = dataset, batch_sampler, seed
        self._checksums: dict[int, int] = {}  # of each epoch's order
        sizes = [len(batch) for batch in self._batches(0)]
        self.length, self.batch_size = sum(sizes), max(sizes)
        self._first_steps = [0, len(sizes)]

    def first_step(self, epoch: int) -> int:
        while len(self._first_steps) <= epoch:
            self._count_next_epoch()
        return self._first_steps[epoch]

    def epoch_of(self, step: int) -> int:
        while self._first_steps[-1] <= step:
            self._count_next_epoch()
        return bisect.bisect_right(self._first_steps, step) - 1

    def rest_of_epoch(self, step: int) -> Iterator[Samples]:
        epoch = self.epoch_of(step)
        first, batches = self._first_steps[epoch], self._batches(epoch)
        order = with_sample_seeds(np.concatenate(batches), self._seed, "train", epoch)
        spans = itertools.pairwise(itertools.accumulate(map(len, batches), initial=0))
        for begin, until in itertools.islice(spans, step - first, None):
            yield order[begin:until]

    def _count_next_epoch(self) -> None:
        count = len(self._batches(len(self._first_steps) - 1))
        self._first_steps.append(self._first_steps[-1] + count)

    def _batches(self, epoch: int) -> list[NDArray[np.int64]]:
        drawn = _call_sampler(self._batch_sampler, self._dataset, self._seed, epoch)
        count, rule = len(self._dataset), "each batch of data.batch_sampler must be a list of"
        batches = [
            _checked_indices(batch, count, rule, f"for batch {number} of epoch {epoch}")
            for number, batch in enumerate(() if drawn is None else drawn)
        ]
        if not batches:
            raise Refusal(
                f"data.batch_sampler gave no batch for epoch {epoch}. Make it return at least one."
            )
        if not _is_same_as_before(self._checksums, epoch, batches):
            raise Refusal(
                "data.batch_sampler gave different batches when it was asked again for epoch "
                f"{epoch}. Make it depend only on its arguments, and do not shuffle its lists in "
                "place."
            )
        return batches


class OneBatch(EqualEpochs):
    """The order for `debug.overfit`: each epoch is one step, on the run's first batch."""

    def __init__(self, epochs: Epochs) -> None:
        self._batch = next(epochs.rest_of_epoch(0))[:]
        self.length, self.batch_size, self._steps = epochs.length, len(self._batch), 1

    def rest_of_epoch(self, step: int) -> Iterator[Samples]:
        yield self._batch


def _is_same_as_before(checksums: dict[int, int], epoch: int, batches: list[Any]) -> bool:
    """Tell whether a sampler's result matches its earlier one for this epoch, and remember it.

    A sampler that keeps state of its own would give a continued run a different order.
    """
    checksum = zlib.crc32(np.concatenate([*batches, list(map(len, batches))]).tobytes())
    return checksums.setdefault(epoch, checksum) == checksum


def drawn_indices(sampler: Sampler, dataset: Sized, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return all the indices that a sampler or a batch sampler draws for an epoch, unchecked."""
    drawn = _call_sampler(sampler, dataset, seed, epoch)
    items = drawn.tolist() if hasattr(drawn, "tolist") else list(drawn)
    return np.concatenate(items) if np.ndim(items[0]) else np.array(items)


def _call_sampler(sampler: Sampler, dataset: Sized, seed: int, epoch: int) -> Any:
    seed_host(derive(seed, "sampler", epoch))
    return sampler(dataset, epoch, generator(seed, "order", epoch))


def _checked_indices(drawn: Any, count: int, rule: str, where: str) -> NDArray[np.int64]:
    """Return a sampler's result as an array. Refuse it unless it holds indices below `count`."""
    drawn = drawn.tolist() if hasattr(drawn, "tolist") else drawn
    indices = np.array(list(drawn) if np.iterable(drawn) else drawn)
    valid = indices.ndim == 1 and indices.size and indices.dtype.kind in "iu"
    if not valid or indices.min() < 0 or indices.max() >= count:
        found = np.array2string(indices, threshold=6) if indices.size else "an empty list"
        raise Refusal(
            f"{rule} one or more whole numbers from 0 to {count - 1}, and {where} it returned "
            f"{found}."
        )
    return indices.astype(np.int64)
