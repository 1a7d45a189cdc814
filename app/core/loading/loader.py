"""Serving micro-batches, with the same bits whether workers do it or the rank itself."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from app.core.loading.batches import LocalBatch, MicroBatch
from app.core.loading.readers.iterable import IterableReader
from app.core.loading.readers.reader import Reader, one_thread
from app.core.loading.transfer import copied_beside_compute
from app.core.loading.workers import Workers
from app.core.nested import map_tensors, to_device


class Loader:
    """Serves one split on the rank's device."""

    def __init__(
        self,
        reader: Reader,
        device: torch.device,
        num_workers: int = 0,
        pin_memory: bool = True,
        prefetch_factor: int | None = 2,
        persistent_workers: bool = True,
        channels_last: bool = False,
    ) -> None:
        """The settings that torch's `DataLoader` has too mean the same as they do there."""
        self._reader, self._device, self._channels_last = reader, device, channels_last
        self._pin = pin_memory and device.type == "cuda"
        self._workers = None
        if num_workers and not isinstance(reader, IterableReader):
            self._workers = Workers(
                reader,
                num_workers=num_workers,
                pin_memory=self._pin,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
            )

    def load(self, batches: Iterable[LocalBatch]) -> Iterator[LocalBatch]:
        """Each batch with its inputs, which must be used up before the next is taken.

        A `BadSample` stands in for inputs that cannot be read.
        """
        batches, ahead = itertools.tee(batches)
        wanted = (micro_batch for batch in ahead for micro_batch in batch.micro_batches)
        inputs = self._workers.read(wanted) if self._workers else self._read_here(wanted)
        if self._pin:
            # Workers have read ahead anyway. Without them, the dataset is asked no sooner.
            inputs = copied_beside_compute(inputs, self._device, ahead=int(bool(self._workers)))
            inputs = map(self._laid_out, inputs)
        elif self._device.type != "cpu" or self._channels_last:
            inputs = map(self._placed, inputs)
        for batch in batches:
            # A copy, since the workers' sampler holds `batch`. Workers in a cycle of references
            # take five seconds each to stop.
            yield replace(batch, inputs=itertools.islice(inputs, len(batch.micro_batches)))

    def read_now(self, micro_batch: MicroBatch) -> Any:
        """Past the workers."""
        return self._placed(next(self._read_here(iter([micro_batch]))))

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _read_here(self, wanted: Iterator[MicroBatch]) -> Iterator[Any]:
        """In bursts, if the dataset allows: a step in between would empty the CPU's caches."""
        ahead = self._reader.read_ahead
        for first in wanted:
            burst = [first, *itertools.islice(wanted, ahead // len(first.samples))]
            with one_thread():
                batches = [self._reader[micro_batch] for micro_batch in burst]
            while batches:
                yield batches.pop(0)

    def _placed(self, inputs: Any) -> Any:
        if self._device.type != "cpu":
            inputs = to_device(inputs, self._device, self._pin)
        return self._laid_out(inputs)

    def _laid_out(self, inputs: Any) -> Any:
        return map_tensors(_channels_last, inputs) if self._channels_last else inputs


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
