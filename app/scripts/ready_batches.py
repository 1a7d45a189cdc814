"""Any iterable of ready batches, such as a list, a generator or a loader of an `IterableDataset`.

Every rank reads all of it, and cuts its own rows out of each batch.
"""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.fingerprints import is_audited
from app.core.loading.batches import HeldInputs, LocalBatch, MicroBatch, Samples, split_evenly
from app.core.loading.loader import to_channels_last
from app.core.loading.readers.reader import one_thread
from app.core.nested import slice_rows, tensors_in, to_device
from app.core.seeding import derive, seed_all
from app.core.system.heartbeat import heartbeat
from app.errors import Refusal
from app.runs.provenance.origin import NOT_READ, DataOrigin
from app.scripts.rank_checks import DIFFERENT_BATCHES, first_that_differs, meet_at
from app.scripts.summaries import Summary, summary_of


class ReadyBatches:
    """The batches of one pass over an iterable. The generators are seeded anew for each batch."""

    batch_size = None  # each batch has its own

    def __init__(self, batches: Iterable[Any], config: Config, runtime: Runtime) -> None:
        is_of_samples = isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)
        if is_of_samples or not isinstance(batches, Iterable):
            raise Refusal(
                "the session needs a DataLoader or another iterable of batches, and got a "
                f"{type(batches).__name__}. Write DataLoader(dataset, batch_size=...)."
            )
        self._batches, self._config, self._runtime = batches, config, runtime
        self.workers = batches.num_workers if isinstance(batches, DataLoader) else 0
        if config.dataloader.num_workers not in (None, self.workers):
            runtime.notices.add(
                "dataloader.num_workers has no effect on batches that cannot be read by index"
            )
        self._current: Any = None

    def for_training(self, seed: int, first: int) -> Generator[LocalBatch]:
        """Yield this rank's part of each global batch, from the batch of index `first` on."""
        ranks = self._runtime.ranks
        for index, batch in itertools.islice(enumerate(self._read(seed)), first, None):
            if is_audited(index - first + 1):
                self._require_alike_on_all_ranks(batch)
            self._current, size = batch, _rows_in(batch)
            most = self._config.with_dataloader(batch_size=size).micro_batch_size(ranks.size)
            local = split_evenly(
                _rows(size),
                math.ceil(size / most),
                ranks,
                derive(seed, "step", index),
                self._runtime.interleaves_micro_batches,
            )
            local.inputs = HeldInputs(
                [self._cut(batch, size, each) for each in local.micro_batches]
            )
            yield local

    def for_scoring(self, seed: int, whole_dataset: bool) -> Generator[tuple[MicroBatch, Any]]:
        """Yield this rank's batches. The ranks take them in turn, and whole."""
        ranks, batches = self._runtime.ranks, enumerate(self._read(seed))
        limit = None if whole_dataset else self._config.debug.eval_batches
        limited = itertools.islice(batches, limit)
        while turn := list(itertools.islice(limited, ranks.size)):
            is_padding = ranks.rank >= len(turn)
            index, batch = turn[0 if is_padding else ranks.rank]
            if turn[0][0] == 0:
                self._require_alike_on_all_ranks(turn[0][1])
            micro_batch = MicroBatch(_rows(_rows_in(batch)), index, derive(seed, index), is_padding)
            yield micro_batch, self._placed(batch)

    def order_checksum(self) -> int:
        return 0  # they have no indices

    def summary(self) -> Summary | None:
        return summary_of(self._current)

    def origin(self) -> DataOrigin:
        return DataOrigin({"train": None}, {"train": NOT_READ})

    def _read(self, seed: int) -> Iterator[Any]:
        """Yield the batches as a single process would read them."""
        runtime, batches, end = self._runtime, None, object()
        for index in itertools.count():
            seed_all(derive(seed, "batch", index), runtime.device)
            with runtime.ranks.as_single_rank(), one_thread():
                batches = iter(self._batches) if batches is None else batches
                batch = next(batches, end)
            if batch is end:
                return
            heartbeat()
            yield batch

    def _require_alike_on_all_ranks(self, batch: Any) -> None:
        meet_at("the next batch", self._runtime.ranks)
        if first_that_differs({"batch": tensors_in(batch)}, self._runtime.ranks):
            self._runtime.notices.stop(DIFFERENT_BATCHES, kind=DIFFERENT_BATCHES)

    def _cut(self, batch: Any, size: int, micro_batch: MicroBatch) -> Any:
        indices = micro_batch.samples.indices
        if len(indices) == size:
            return self._placed(batch)
        shapes = [list(tensor.shape) for tensor in tensors_in(batch) if tensor.ndim]
        if any(shape[0] != size for shape in shapes):
            raise Refusal(
                "a ready batch is cut into micro-batches along its first dimension, which differs "
                f"among its tensors: {shapes[:6]}. Give all a row for each sample, or use a "
                "DataLoader that collates single samples."
            )
        return self._placed(slice_rows(batch, slice(int(indices[0]), int(indices[-1]) + 1), size))

    def _placed(self, batch: Any) -> Any:
        device = self._runtime.device
        if device.type != "cpu":
            batch = to_device(batch, device, self._config.dataloader.pin_memory)
        return to_channels_last(batch) if self._config.channels_last else batch


def _rows_in(batch: Any) -> int:
    rows = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)
    if not rows:
        raise Refusal(
            f"the session cannot count the samples of a batch, a {type(batch).__name__}. Give each "
            "batch a tensor with a row for each sample."
        )
    return rows


def _rows(count: int) -> Samples:
    return Samples(np.arange(count), np.zeros(count, np.int64))
