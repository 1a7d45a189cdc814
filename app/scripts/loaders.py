"""Reading a script's `DataLoader` through the engine, in an order that follows from a seed."""

import copy
import itertools
import math
import sys
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Sized
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from app.adapters.samplers import replace_generators
from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.fingerprints import digest
from app.core.loading.bad_samples import BadSample
from app.core.loading.batches import (
    HeldInputs,
    LocalBatch,
    MicroBatch,
    Samples,
    split_at,
    with_sample_seeds,
)
from app.core.loading.forking import try_in_fork
from app.core.loading.loader import Loader
from app.core.loading.readers.reader import Reader
from app.core.loading.train_loader import TrainLoader
from app.core.notices import Notices
from app.core.seeding import derive, generator, seed_host
from app.errors import Refusal
from app.runs.provenance.origin import NOT_READ, DataOrigin
from app.scripts.summaries import Summary, summary_of
from app.training.data.shortcuts import try_getitems
from app.training.data.splits import map_style_reader

# A sampler may be endless, so only this many batches are drawn at a time.
_BATCHES_PER_DRAW = 1024
_SUMMARIZED_SAMPLES = 32
# Making a reader may take trials in other processes, so each loader's is kept.
_readers: "WeakKeyDictionary[DataLoader[Any], Reader]" = WeakKeyDictionary()


def is_indexed(loader: object) -> bool:
    """Tell whether the loader collates samples by their indices, so that ranks can share them."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


class IndexedBatches:
    """The batches of one pass over a `DataLoader`, of which each rank reads only its own share.

    The workers are new for each pass, so they see the dataset as it is then.
    """

    def __init__(
        self, loader: "DataLoader[Any]", name: str, config: Config, runtime: Runtime
    ) -> None:
        self._given, self._config, self._runtime = loader, config, runtime
        settings = config.dataloader
        self.workers = loader.num_workers if settings.num_workers is None else settings.workers
        self.batch_size = loader.batch_size  # None with a batch sampler
        self._reader = _reader_of(loader, name, config, runtime.notices)
        self._loader = Loader(
            self._reader,
            runtime.device,
            self.workers,
            settings.pin_memory,
            settings.prefetch_factor,
            persistent_workers=False,
            channels_last=config.channels_last,
            worker_init_fn=loader.worker_init_fn,
        )
        self._current: Samples | None = None

    def for_training(self, seed: int, first: int) -> Generator[LocalBatch]:
        """Draw the order now, and return this rank's part of each batch from index `first` on."""
        drawn = self._drawn(seed)
        begun = itertools.chain(list(itertools.islice(drawn, 1)), drawn)
        return self._read(_Order(begun, seed), seed, first)

    def order_checksum(self) -> int:
        """Return a checksum of the current batch's indices."""
        assert self._current is not None
        return zlib.crc32(self._current.indices.tobytes())

    def _read(self, order: "_Order", seed: int, first: int) -> Generator[LocalBatch]:
        micro_batch_size = cache(self._micro_batch_size)
        batches = TrainLoader(
            order, self._loader, self._runtime, seed, sys.maxsize, micro_batch_size
        )
        with closing(self._loader):
            for index in itertools.count(first):
                try:
                    batch = batches.batch(index)
                except StopIteration:
                    return
                self._current = order.handed_out.popleft()
                yield replace(batch, inputs=HeldInputs(list(batch.inputs)))

    def for_scoring(self, seed: int, whole_dataset: bool) -> Generator[tuple[MicroBatch, Any]]:
        """Yield this rank's micro-batches, which over all ranks have each sample once."""
        groups = self._scored_groups(seed, whole_dataset)
        if self._config.debug.eval_batches and not whole_dataset:
            groups = groups[: self._config.debug.eval_batches]
        if not groups:
            return
        samples = with_sample_seeds(np.concatenate(groups), seed)
        starts = itertools.accumulate(map(len, groups[:-1]), initial=0)
        with closing(self._loader):
            for batch in self._loader.load([split_at(samples, starts, self._runtime.ranks, seed)]):
                for micro_batch, inputs in batch:
                    if isinstance(inputs, BadSample):
                        raise inputs
                    yield micro_batch, inputs

    def summary(self) -> Summary | None:
        """Summarize the current global batch, or return None if it cannot be read alike twice."""
        samples = self._current
        assert samples is not None

        def read_twice() -> Summary | None:
            few = samples[:_SUMMARIZED_SAMPLES]
            first, second = (summary_of(self._reader.read_or_raise(few)) for _ in range(2))
            return first if first == second else None

        # A fork reads them, since a read may open a file or advance the dataset's own generator.
        found = try_in_fork(read_twice, fallback=None)
        return found and replace(found, order=self.order_checksum())

    def origin(self) -> DataOrigin:
        """Describe the dataset by its size and first samples, by which runs are compared."""
        reader = self._reader

        def digest_of_first() -> str:
            return digest(reader.read_or_raise(reader.first_samples(_SUMMARIZED_SAMPLES)))

        found = try_in_fork(digest_of_first, fallback=NOT_READ)
        size = len(reader.dataset) if isinstance(reader.dataset, Sized) else None
        return DataOrigin({"train": size}, {"train": found}, follows_seed=True)

    def _micro_batch_size(self, samples: int) -> int:
        config = self._config.with_dataloader(batch_size=self.batch_size or samples)
        return config.micro_batch_size(self._runtime.ranks.size)

    def _drawn(self, seed: int) -> Iterator[NDArray[np.int64]]:
        """Yield the indices of each batch, as the loader's samplers draw them for this seed."""
        sampler = self._batch_sampler()
        replace_generators(sampler, generator(seed, "order"))
        seed_host(derive(seed, "sampler"))
        batches = iter(sampler)
        for draw in itertools.count():
            drawn = list(itertools.islice(batches, _BATCHES_PER_DRAW))
            yield from map(_as_indices, drawn)
            if len(drawn) < _BATCHES_PER_DRAW:
                return
            seed_host(derive(seed, "sampler", draw))

    def _batch_sampler(self) -> Any:
        """Return the loader's batch sampler, with any `DistributedSampler` set to one rank."""
        batches: Any = self._given.batch_sampler
        if isinstance(batches, DistributedSampler):
            return self._for_one_rank(batches)
        if isinstance(getattr(batches, "sampler", None), DistributedSampler):
            batches = copy.copy(batches)
            batches.sampler = self._for_one_rank(batches.sampler)
        return batches

    def _for_one_rank(self, sampler: "DistributedSampler[Any]") -> "DistributedSampler[Any]":
        if sampler.num_replicas > 1:
            self._runtime.notices.add(
                "the loader's DistributedSampler is used as on one rank, since the session shares "
                "out each batch itself; the loader's batch_size counts for all ranks together"
            )
        whole: Any = copy.copy(sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(whole.dataset)
        return whole  # type: ignore[no-any-return]

    def _scored_groups(self, seed: int, whole_dataset: bool) -> list[NDArray[np.int64]]:
        """Return the indices of each forward pass. Their size does not depend on the ranks."""
        settings, batches = self._config.dataloader, self._batch_sampler()
        indices = np.arange(len(self._reader.dataset))
        if type(batches) is not BatchSampler:
            groups = list(self._drawn(seed))
            if not whole_dataset:
                return groups
            own_size = min(map(len, groups), default=1)
        else:
            own_size = batches.batch_size
            if not (whole_dataset or _draws_each_once(batches.sampler, len(indices))):
                seed_host(derive(seed, "sampler"))
                replace_generators(batches, generator(seed, "order"))
                indices = _as_indices(list(batches.sampler))
        size = int(
            settings.eval_batch_size or min(own_size, int(settings.micro_batch_size or own_size))
        )
        return [indices[n * size : (n + 1) * size] for n in range(math.ceil(len(indices) / size))]


class _Order:
    """Presents one pass over a sampler to the `TrainLoader`, as a run of one epoch."""

    length = batch_size = 0  # neither is known in advance, and the `TrainLoader` needs neither

    def __init__(self, batches: Iterator[NDArray[np.int64]], seed: int) -> None:
        self._batches, self._seed = batches, seed
        self.handed_out: deque[Samples] = deque()  # workers read some batches ahead

    def first_step(self, epoch: int) -> int:
        return sys.maxsize if epoch else 0

    def epoch_of(self, step: int) -> int:
        return 0

    def rest_of_epoch(self, step: int) -> Iterator[Samples]:
        for index, indices in itertools.islice(enumerate(self._batches), step, None):
            self.handed_out.append(with_sample_seeds(indices, self._seed, index))
            yield self.handed_out[-1]


def _as_indices(batch: Any) -> NDArray[np.int64]:
    indices = np.asarray(batch)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise Refusal(
            f"the loader's sampler must give whole numbers, and has given {str(batch)[:60]}. To "
            "use other keys, give the session an iterable of ready batches, such as iter(loader)."
        )
    return indices.astype(np.int64, copy=False)


def _draws_each_once(sampler: Any, count: int) -> bool:
    is_plain = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    return is_plain and len(sampler) == count and not getattr(sampler, "replacement", False)


def _reader_of(loader: "DataLoader[Any]", name: str, config: Config, notices: Notices) -> Reader:
    collate = None if loader.collate_fn is default_collate else loader.collate_fn
    known = _readers.get(loader)
    if known is None or known.collate is not collate:
        reader = _readers[loader] = map_style_reader(loader.dataset, collate, name, config)
        notices.add(*try_getitems({name: reader}))
    return _readers[loader]
