"""Loading micro-batches, with the same bits whether workers read them or the rank itself does."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.core.loading.batches import LocalBatch, MicroBatch
from app.core.loading.readers.iterable import IterableReader
from app.core.loading.readers.reader import Reader, one_thread
from app.core.loading.transfer import prefetch_to_device
from app.core.loading.workers import WorkerInit, Workers
from app.core.nested import map_tensors, to_device


class Loader:
    """Reads the micro-batches of one split, and moves them to the rank's device."""

    def __init__(
        self,
        reader: Reader,
        device: torch.device,
        num_workers: int = 0,
        pin_memory: bool = True,
        prefetch_factor: int | None = 2,
        persistent_workers: bool = True,
        channels_last: bool = False,
        worker_init_fn: WorkerInit | None = None,
    ) -> None:
        """Arguments with the same name as one of torch's `DataLoader` have the same meaning."""
        self._reader, self._device, self._channels_last = reader, device, channels_last
        self._pin = pin_memory and device.type == "cuda"
        self._new_workers = partial(
            Workers,
            reader,
            worker_init_fn,
            num_workers=num_workers,
            pin_memory=self._pin,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
        )
        has_workers = num_workers and not isinstance(reader, IterableReader)
        self._workers = self._new_workers() if has_workers else None

    def load(self, batches: Iterable[LocalBatch]) -> Iterator[LocalBatch]:
        """Yield each batch with its inputs, which must be consumed before the next is taken.

        A `BadSample` takes the place of inputs that cannot be read.
        """
        batches, ahead = itertools.tee(batches)
        micro_batches = (micro_batch for batch in ahead for micro_batch in batch.micro_batches)
        inputs = (
            self._workers.read(micro_batches)
            if self._workers
            else self._read_in_process(micro_batches)
        )
        # Copy ahead only with workers, which have read ahead anyway. Without them, it would make
        # this process read the dataset earlier.
        inputs = self._on_device(inputs, ahead=int(bool(self._workers)))
        for batch in batches:
            # Yield a copy. The workers' sampler holds `batch`, so setting its inputs would make a
            # reference cycle, and workers in such a cycle take five seconds each to stop.
            yield replace(batch, inputs=itertools.islice(inputs, len(batch.micro_batches)))

    def read_in_process(self, micro_batch: MicroBatch) -> Any:
        """Read one micro-batch in this process, without the loader's workers."""
        return next(self._on_device(self._read_in_process(iter([micro_batch])), ahead=0))

    def restart_workers(self) -> None:
        """End the workers. The next read forks new ones, which see the dataset as it is then."""
        if self._workers:
            self._workers.close()
            self._workers = self._new_workers()

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _read_in_process(self, micro_batches: Iterator[MicroBatch]) -> Iterator[Any]:
        """Read micro-batches in this process, several at a time if the dataset sets `read_ahead`.

        Reading several is faster, since a training step between two reads empties the CPU's caches.
        """
        ahead = self._reader.read_ahead
        for first in micro_batches:
            burst = [first, *itertools.islice(micro_batches, ahead // len(first.samples))]
            with one_thread():
                batches = [self._reader[micro_batch] for micro_batch in burst]
            while batches:
                yield batches.pop(0)

    def _on_device(self, inputs: Iterator[Any], ahead: int) -> Iterator[Any]:
        if self._pin:
            inputs = prefetch_to_device(inputs, self._device, ahead)
        elif self._device.type != "cpu":
            inputs = map(partial(to_device, device=self._device), inputs)
        return map(to_channels_last, inputs) if self._channels_last else inputs


def to_channels_last(batch: Any) -> Any:
    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    return map_tensors(converted, batch)
