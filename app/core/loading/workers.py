"""The processes that read micro-batches for a rank, and how they send them to it."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Generator, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakSet

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data import DataLoader

from app.core.loading.batches import MicroBatch
from app.core.loading.forking import reopen_inherited_files
from app.core.loading.readers.reader import Reader
from app.core.system import signals

_MOST_BYTES_BY_VALUE = 2**19


def send_small_tensors_by_value() -> None:
    """Call it in a worker. torch shares each tensor's memory, which takes a connection of its own.

    Whole storages are sent, so that views keep their strides, on which a kernel's bits depend.
    """
    ForkingPickler.register(torch.UntypedStorage, _reduce)


def _reduce(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu" or not 0 < storage.nbytes() <= _MOST_BYTES_BY_VALUE:
        return reduce_storage(storage)
    return _storage, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes(),)


def _storage(content: bytes) -> torch.UntypedStorage:
    tensor = torch.empty(len(content), dtype=torch.uint8)
    tensor.numpy().data[:] = content
    return tensor.untyped_storage()


class Workers:
    def __init__(self, reader: Reader, **settings: Any) -> None:
        """The `settings` go to torch's `DataLoader`."""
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
            worker_init_fn=lambda _: _start_worker(closed),
            # A rank would pass on its own start method, which pickles the data for each worker.
            multiprocessing_context="fork",
            **settings,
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
