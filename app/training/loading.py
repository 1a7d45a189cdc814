"""Reading micro-batches, with the same bits whether workers do it or the rank itself."""

import itertools
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from app.config.schema import Config
from app.errors import Refusal
from app.runtime import signals
from app.runtime.numerics import one_thread
from app.runtime.seeding import derive, seed_all, seed_host
from app.training.batches import MicroBatch, Share
from app.training.nested import map_tensors


class Reader(Dataset[Any]):
    """Turns a `MicroBatch` into the batch that the task is given."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self._collate = collate
        self._device = torch.device("cpu")

    def keep_on(self, device: torch.device) -> None:
        if device != self._device:
            self.dataset.to(device)
        self._device = device

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        indices, seeds = micro_batch.samples.indices, micro_batch.samples.seeds
        with one_thread():
            if self._collate is None and hasattr(type(self.dataset), "get_batch"):
                seed_all(derive(micro_batch.seed, "collate"), self._device)
                return self.dataset.get_batch(torch.from_numpy(indices), torch.from_numpy(seeds))
            samples, takes_seed = [], hasattr(type(self.dataset), "get_sample")
            for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
                seed_host(seed)
                samples.append(
                    self.dataset.get_sample(index, seed) if takes_seed else self.dataset[index]
                )
            seed_host(derive(micro_batch.seed, "collate"))
            return (self._collate or default_collate)(samples)


class Loader:
    """Serves one split on the rank's device."""

    def __init__(self, reader: Reader, config: Config, device: torch.device) -> None:
        self._reader = reader
        self._channels_last = config.channels_last
        self._device = device
        self._pin = config.dataloader.pin_memory and device.type == "cuda"
        self._workers = _Workers(reader, config, self._pin) if config.dataloader.workers else None

    def serve(self, shares: Iterable[Share]) -> Iterator[tuple[Share, Iterator[Any]]]:
        """Each share with its batches, which must be used up before the next is taken."""
        shares, ahead = itertools.tee(shares)
        wanted = (micro_batch for share in ahead for micro_batch in share.micro_batches)
        batches = self._workers.read(wanted) if self._workers else map(self._read_here, wanted)
        if self._device.type != "cpu" or self._channels_last:
            batches = (map_tensors(self._to_device, batch) for batch in batches)
        for share in shares:
            yield share, itertools.islice(batches, len(share.micro_batches))

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _read_here(self, micro_batch: MicroBatch) -> Any:
        return self._reader[micro_batch]

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self._pin and tensor.is_cpu:
            tensor = tensor.pin_memory()
        tensor = tensor.to(self._device, non_blocking=True)
        if self._channels_last and tensor.ndim == 4:
            return tensor.to(memory_format=torch.channels_last)
        return tensor


class _Workers:
    def __init__(self, reader: Reader, config: Config, pin: bool) -> None:
        settings = config.dataloader
        self._wanted = _Wanted()
        self._closed = multiprocessing.RawValue("b", False)
        closed = self._closed
        # The user chose the count, and workers that mostly wait do pay beyond the cores.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader: Any = DataLoader(
            _InWorker(reader),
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
            return map(_raise_if_refused, iter(self._loader))

    def close(self) -> None:
        self._closed.value = True
        self._loader = None  # torch stops the workers when their iterator is collected


class _InWorker(Dataset[Any]):
    """Hands a refusal over as a value. torch would put a traceback into its message."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        try:
            return self._reader[micro_batch]
        except Refusal as refusal:
            return refusal


def _raise_if_refused(batch: Any) -> Any:
    if isinstance(batch, Refusal):
        raise batch
    return batch


class _Wanted:
    """A sampler that can be refilled, so that the workers can stay."""

    micro_batches: Iterator[MicroBatch] = iter(())

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.micro_batches


def _start_worker(closed: Any) -> None:
    """A signal to the process group reaches workers too, while their rank still needs them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    # Ignoring SIGTERM for good would hang the exit, which ends leftover workers with it.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closed.value else None)
    signals.release_signals()
    signals.exit_with_parent()
