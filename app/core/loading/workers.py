"""The worker processes that read micro-batches for a rank and send them to it."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Generator, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakSet

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data import DataLoader, get_worker_info

from app.core.loading.batches import MicroBatch
from app.core.loading.forking import reopen_inherited_files
from app.core.loading.readers.reader import Reader
from app.core.system import signals

_MOST_BYTES_BY_VALUE = 2**19
WorkerInit = Callable[[int], object]


def send_small_tensors_by_value() -> None:
    """Make this worker send small tensors as bytes instead of through shared memory.

    Sharing a tensor's memory takes a connection of its own, which is slow. Whole storages are sent,
    so that views keep their strides, which can change the bits of a kernel's result.
    """
    # `DataLoader` has no option for this, so replace the reducer that torch has registered.
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage_by_value)


def _reduce_storage_by_value(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu" or not 0 < storage.nbytes() <= _MOST_BYTES_BY_VALUE:
        return reduce_storage(storage)
    return _storage_from_bytes, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes(),)


def _storage_from_bytes(content: bytes) -> torch.UntypedStorage:
    tensor = torch.empty(len(content), dtype=torch.uint8)
    tensor.numpy().data[:] = content
    return tensor.untyped_storage()


class Workers:
    """A torch `DataLoader` whose workers each read whole micro-batches."""

    def __init__(
        self, reader: Reader, worker_init_fn: WorkerInit | None = None, **settings: Any
    ) -> None:
        """The `settings` go to torch's `DataLoader`."""
        self._sampler = _RefillableSampler()
        self._streams: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._closed = multiprocessing.RawValue("b", False)
        closed = self._closed
        # The user chose the count, and more workers than cores do help if they mostly wait.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader: Any = DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            collate_fn=lambda batch: batch,
            worker_init_fn=partial(_start_worker, closed, worker_init_fn),
            # The default is the rank's own start method, which pickles the data for each worker.
            multiprocessing_context="fork",
            **settings,
        )

    def read(self, micro_batches: Iterator[MicroBatch]) -> Iterator[Any]:
        """Start reading these micro-batches, and return an iterator over their inputs, in order."""
        self._sampler.micro_batches = micro_batches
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


class _RefillableSampler:
    """A sampler that can be given new micro-batches, so that persistent workers can be reused."""

    micro_batches: Iterator[MicroBatch] = iter(())

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.micro_batches


def _start_worker(closed: Any, users_init: WorkerInit | None, number: int) -> None:
    """Set up a new worker, which ignores stop signals until its loader is `closed`.

    A signal to the process group reaches the workers too, while their rank still needs them.
    """
    for stopping in signals.STOPPING:
        signal.signal(stopping, signal.SIG_IGN)
    # At exit, leftover workers are ended with SIGTERM, so always ignoring it would hang the exit.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closed.value else None)
    reopen_inherited_files()
    send_small_tensors_by_value()
    signals.release_signals()
    signals.exit_with_parent()
    if users_init:
        # The function expects the user's dataset there, and the frozen object has the reader.
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        users_init(number)
