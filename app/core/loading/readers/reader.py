"""From a micro-batch's indices and seeds to the batch that the task is given."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.compiler.config
from torch.utils.data import default_collate

from app.core.loading.bad_samples import BadSample, bad_sample
from app.core.loading.batches import MicroBatch, Samples
from app.core.loading.readers.cache import SampleCache
from app.core.loading.readers.samples import SampleReader
from app.core.loading.readers.tensor_rows import collated_rows
from app.core.nested import tensors_in
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_all, seed_host
from app.core.system.memory import is_out_of_memory


class Reader:
    """Call it on one thread, as a worker does."""

    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any] | None, split: str = "train"
    ) -> None:
        self.dataset, self.split = dataset, split
        self.read_ahead: int = getattr(dataset, "read_ahead", 0)  # samples
        self._collate = collate
        self._device = torch.device("cpu")
        self.samples = SampleReader(dataset)
        self.cache: SampleCache | None = None
        self._get_batch = None if collate else optional_method(dataset, "get_batch")

    def reads_samples(self) -> bool:
        """By their indices, and not whole batches."""
        return not self._get_batch

    def keep_on(self, device: torch.device) -> None:
        if device != self._device:
            self.dataset.to(device)
        self._device = device

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        """The batch, or a `BadSample` for the caller to raise."""
        try:
            return self._batch(micro_batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return self._blame(error, micro_batch)

    def _batch(self, micro_batch: MicroBatch) -> Any:
        chosen = micro_batch.samples
        if self._get_batch and chosen.items is None:
            seed_all(derive(micro_batch.seed, "collate"), self._device)
            return self._get_batch(torch.from_numpy(chosen.indices), torch.from_numpy(chosen.seeds))
        is_by_index = chosen.items is None and not self.samples.takes_seeds
        may_be_rows = is_by_index and self._collate in (None, default_collate)
        if may_be_rows and (rows := collated_rows(self.dataset, chosen.indices)) is not None:
            return rows
        samples = self._samples(chosen)
        seed_host(derive(micro_batch.seed, "collate"))
        return (self._collate or default_collate)(samples)

    def _blame(self, error: Exception, micro_batch: MicroBatch) -> BadSample:
        """Which sample fails by itself, or else beside the first, as one of another shape does."""
        samples = micro_batch.samples
        if (index := self.samples.index_in_hand) is not None:
            self.samples.index_in_hand = None
            return bad_sample(error, self.split, [index])
        what = "read" if self._get_batch else "collated"
        numbers = range(len(samples))
        for chosen in [*([n] for n in numbers), *([0, n] for n in numbers[1:])]:
            few = samples.chosen(chosen)
            try:
                self._batch(replace(micro_batch, samples=few))
            except Exception as again:
                if type(again) is type(error):
                    if not self._get_batch:  # in a worker, torch's message has no shapes
                        again.add_note(_what_hinders_collating(self._samples(few)))
                    return bad_sample(again, self.split, few.indices.tolist(), what)
        return bad_sample(error, self.split, samples.indices.tolist(), what)

    def _samples(self, chosen: Samples) -> list[Any]:
        if chosen.items is not None:
            return list(chosen.items)
        return (self.cache or self.samples).read(chosen)


def _what_hinders_collating(samples: list[Any]) -> str:
    by_name = [sample for sample in samples if isinstance(sample, Mapping)]
    for name in [name for sample in by_name for name, value in sample.items() if value is None]:
        return f"'{name}' is None. Leave it out, fill it in, or give the data a `collate`."
    shapes = [[list(tensor.shape) for tensor in tensors_in(sample)] for sample in samples]
    return f"Their tensors' shapes: {' and '.join(map(str, shapes))}"


@contextmanager
def one_thread() -> Iterator[None]:
    """As in a loader's worker. The number of threads changes the bits of a sum."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
