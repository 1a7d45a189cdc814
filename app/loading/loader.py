"""Serving micro-batches, with the same bits whether workers do it or the rank itself."""

import itertools
import multiprocessing
import os
import signal
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from app.config.schema import Config
from app.loading.batches import LocalBatch, MicroBatch
from app.loading.forking import reopen_inherited_files
from app.loading.iterables import IterableReader
from app.loading.reader import Reader
from app.loading.sending import send_small_tensors_by_value
from app.loading.transfer import copied_beside_compute
from app.runtime import signals
from app.runtime.nested import map_tensors, to_device
from app.runtime.numerics import one_thread


class Loader:
    """Serves one split on the rank's device."""

    def __init__(self, reader: Reader, config: Config, device: torch.device) -> None:
        self._reader = reader
        self._channels_last = config.channels_last
        self._device = device
        self._pin = config.dataloader.pin_memory and device.type == "cuda"
        has_workers = config.dataloader.workers and not isinstance(reader, IterableReader)
        self._workers = _Workers(reader, config, self._pin) if has_workers else None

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


class _Workers:
    def __init__(self, reader: Reader, config: Config, pin: bool) -> None:
        settings = config.dataloader
        self._wanted = _Wanted()
        self._streams: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._closed = multiprocessing.RawValue("b", False)
        closed = self._closed
        # The user chose the count, and workers that mostly wait do pay beyond the cores.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader: Any = DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._wanted,
            collate_fn=lambda batch: batch,
            num_workers=settings.workers,
            pin_memory=pin,
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=settings.persistent_workers,
            worker_init_fn=lambda _: _start_worker(closed),
            # A rank would pass on its own start method, which pickles the data for each worker.
            multiprocessing_context="fork",
        )

    def read(self, wanted: Iterator[MicroBatch]) -> Iterator[Any]:
        self._wanted.micro_batches = wanted
        with signals.signals_held():
            batches: Iterator[Any] = iter(self._loader)
        stream = (batch for batch in batches)
        self._streams.add(stream)
        return stream

    def close(self) -> None:
        self._closed.value = True
        for stream in self._streams:
            stream.close()  # whoever still holds a batch must not keep the workers alive
        self._loader = None  # torch stops the workers when their iterator is collected


class _Wanted:
    """A sampler that can be refilled, so that the workers can stay."""

    micro_batches: Iterator[MicroBatch] = iter(())

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.micro_batches


def _start_worker(closed: Any) -> None:
    """A signal to the process group reaches workers too, while their rank still needs them."""
    for number in signals.STOPPING:
        signal.signal(number, signal.SIG_IGN)
    # Ignoring SIGTERM for good would hang the exit, which ends leftover workers with it.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closed.value else None)
    reopen_inherited_files()
    send_small_tensors_by_value()
    signals.release_signals()
    signals.exit_with_parent()
