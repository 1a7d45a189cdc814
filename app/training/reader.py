"""From a micro-batch's indices and seeds to the batch that the task is given."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from app.runtime.seeding import derive, only_torch_drew, seed_all, seed_host
from app.training.batches import MicroBatch


class Reader:
    """Call it on one thread, as a worker does."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self._collate = collate
        self._device = torch.device("cpu")
        self._needs_torch_alone: bool | None = None
        self._takes_seed = _takes_seed(dataset)

    def keep_on(self, device: torch.device) -> None:
        if device != self._device:
            self.dataset.to(device)
        self._device = device

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        indices, seeds = micro_batch.samples.indices, micro_batch.samples.seeds
        if hasattr(type(self.dataset), "get_batch") and self._collate is None:
            seed_all(derive(micro_batch.seed, "collate"), self._device)
            return self.dataset.get_batch(torch.from_numpy(indices), torch.from_numpy(seeds))
        samples = self._samples(indices.tolist(), seeds.tolist())
        seed_host(derive(micro_batch.seed, "collate"))
        return (self._collate or default_collate)(samples)

    def _samples(self, indices: list[int], seeds: list[int]) -> list[Any]:
        """Seeding NumPy and `random` can be a fifth of a cheap sample, so it stops if unused.

        Should a later sample draw from them after all, its micro-batch is read again.
        """
        if self._needs_torch_alone:
            seed_host(0)
            samples = self._read(indices, seeds, torch.default_generator.manual_seed)
            self._needs_torch_alone = only_torch_drew(0)
            if self._needs_torch_alone:
                return samples
        samples = self._read(indices, seeds, seed_host)
        if self._needs_torch_alone is None:
            self._needs_torch_alone = only_torch_drew(seeds[-1])
        return samples

    def _read(self, indices: list[int], seeds: list[int], seed: Callable[[int], Any]) -> list[Any]:
        dataset, takes_seed, samples = self.dataset, self._takes_seed, []
        for index, own in zip(indices, seeds, strict=True):
            seed(own)
            samples.append(dataset.get_sample(index, own) if takes_seed else dataset[index])
        return samples


def _takes_seed(dataset: Any) -> bool:
    """Beside `__getitem__`, a method of that name may be a helper of the dataset's own."""
    if not (hasattr(type(dataset), "get_sample") and hasattr(dataset, "__getitem__")):
        return hasattr(type(dataset), "get_sample")
    after_index = list(inspect.signature(dataset.get_sample).parameters.values())[1:]
    return [(p.name, p.default) for p in after_index] == [("seed", inspect.Parameter.empty)]
