"""Turning a micro-batch's indices and seeds into the batch that the task is given."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.compiler.config
from torch.utils.data import default_collate

from app.core.loading.bad_samples import BadSample, bad_sample
from app.core.loading.batches import MicroBatch, Samples, with_sample_seeds
from app.core.loading.readers.cache import SampleCache
from app.core.loading.readers.samples import SampleReader
from app.core.loading.readers.tensor_rows import collated_rows
from app.core.nested import map_tensors, tensors_in
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_all, seed_host
from app.core.system.memory import is_out_of_memory


class Reader:
    """Reads and collates the micro-batches of one dataset.

    Use it within `one_thread()`, so that it computes the same bits as in a worker.
    """

    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any] | None, split: str = "train"
    ) -> None:
        self.dataset, self.split = dataset, split
        self.read_ahead: int = getattr(dataset, "read_ahead", 0)  # a number of samples
        self.collate = collate
        self._device = torch.device("cpu")
        self.samples = SampleReader(dataset)
        self.cache: SampleCache | None = None
        self._get_batch = None if collate else optional_method(dataset, "get_batch")
        self._has_own_collation = bool(optional_method(dataset, "collated_by_default"))
        self.reads_samples = not self._get_batch  # by their indices, rather than as whole batches

    def has_ready_batches(self) -> bool:
        """Tell whether `__getitems__` gives what `collate` needs, and single samples do not.

        Call it in another process, since a read may advance a generator that the dataset owns.
        """
        collate = self.collate or default_collate
        # With two sizes, a tuple of columns cannot pass for a list of samples.
        tried = [with_sample_seeds(np.arange(size) % len(self.dataset), 0) for size in (2, 3)]
        together = [self.dataset.__getitems__(each.indices.tolist()) for each in tried]
        are_samples = all(isinstance(each, list | tuple) for each in together)
        are_samples = are_samples and list(map(len, together)) == [2, 3]
        batch = collate(together[1])
        try:
            from_samples = collate(self.samples.one_by_one(tried[1]))
        except Exception:
            return True
        if are_samples or self.collate is None:
            return False
        return _structure(batch) != _structure(from_samples)

    def read_ready_batches(self) -> None:
        """From now on, pass what `__getitems__` returns to `collate`, as a `DataLoader` does."""
        dataset, collate = self.dataset, self.collate or default_collate
        self._get_batch = lambda indices, _: collate(dataset.__getitems__(indices.tolist()))
        self.reads_samples = False

    def keep_on(self, device: torch.device) -> None:
        """Move the dataset to this device, unless it is already there."""
        if device != self._device:
            self.dataset.to(device)
        self._device = device

    def first_samples(self, count: int) -> Samples:
        return with_sample_seeds(np.arange(min(count, len(self.dataset))), 0)

    def read_or_raise(self, samples: Samples, seed: int = 0) -> Any:
        """Read these samples as one batch, on one thread, and raise a `BadSample` if that fails."""
        with one_thread():
            batch = self[MicroBatch(samples, 0, seed, is_padding=False)]
        if isinstance(batch, BadSample):
            raise batch
        return batch

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        """Return the collated batch, or a `BadSample` for the caller to raise."""
        try:
            return self._batch(micro_batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return self._find_bad_sample(error, micro_batch)

    def _batch(self, micro_batch: MicroBatch) -> Any:
        chosen = micro_batch.samples
        if self._get_batch and chosen.items is None:
            seed_all(derive(micro_batch.seed, "collate"), self._device)
            return self._get_batch(torch.from_numpy(chosen.indices), torch.from_numpy(chosen.seeds))
        is_by_index = chosen.items is None and not self.samples.takes_seeds
        may_be_rows = is_by_index and self.collate in (None, default_collate)
        if may_be_rows:
            collated = (
                type(self.dataset).collated_by_default if self._has_own_collation else collated_rows
            )
            if (rows := collated(self.dataset, chosen.indices)) is not None:
                return rows
        samples = self._samples(chosen)
        seed_host(derive(micro_batch.seed, "collate"))
        return (self.collate or default_collate)(samples)

    def _find_bad_sample(self, error: Exception, micro_batch: MicroBatch) -> BadSample:
        """Find the sample that caused `error`, and return a `BadSample` that names it.

        Try each sample alone, and then together with the first, which finds one of another shape.
        """
        samples = micro_batch.samples
        if (index := self.samples.current_index) is not None:
            self.samples.current_index = None
            return bad_sample(error, self.split, [index])
        what = "read" if self._get_batch else "collated"
        alone = [[position] for position in range(len(samples))]
        with_first = [[0, position] for position in range(1, len(samples))]
        for positions in alone + with_first:
            few = samples.select(positions)
            try:
                self._batch(replace(micro_batch, samples=few))
            except Exception as again:
                if type(again) is type(error):
                    if not self._get_batch:  # in a worker, torch's message has no shapes
                        again.add_note(_collate_error_hint(self._samples(few)))
                    return bad_sample(again, self.split, few.indices.tolist(), what)
        return bad_sample(error, self.split, samples.indices.tolist(), what)

    def _samples(self, chosen: Samples) -> list[Any]:
        if chosen.items is not None:
            return list(chosen.items)
        return (self.cache or self.samples).read(chosen)


def _structure(batch: Any) -> str:
    return repr(map_tensors(lambda tensor: (tensor.dtype, tensor.shape), batch))


def _collate_error_hint(samples: list[Any]) -> str:
    for sample in samples:
        if not isinstance(sample, Mapping):
            continue
        for name, value in sample.items():
            if value is None:
                return f"'{name}' is None. Leave it out, fill it in, or give the data a `collate`."
    shapes = [[list(tensor.shape) for tensor in tensors_in(sample)] for sample in samples]
    return f"Their tensors' shapes: {' and '.join(map(str, shapes))}"


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread, as a worker does. The number of threads changes a sum's bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
