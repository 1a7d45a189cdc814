"""A dataset's samples, each as it is when it is read alone under its own seed."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from app.core.loading.batches import Samples, seeded
from app.core.loading.readers.comparing import are_same
from app.core.optional_methods import optional_method
from app.core.seeding import nothing_drew, only_torch_drew, seed_host
from app.errors import Refusal

_TRIED_SAMPLES = 16
_READING_METHODS = {"__getitem__", "__getitems__"}
_DRAWS = "its samples draw random numbers"
_DIFFERS = "it gives other samples than __getitem__"


class SampleReader:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._get_sample = optional_method(dataset, "get_sample")
        self.takes_seeds = self._get_sample is not None
        self._needs_torch_alone: bool | None = None
        self.uses_getitems = False  # until `obstacle_to_getitems` has found none
        self._batches = 0
        self.index_in_hand: int | None = None  # after an error, the sample that raised it

    def has_getitems(self) -> bool:
        *_, innermost = self._within_subsets()
        return not self.takes_seeds and callable(getattr(innermost, "__getitems__", None))

    def _within_subsets(self) -> Iterator[type]:
        dataset = self._dataset
        yield type(dataset)
        while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
            dataset = dataset.dataset
            yield type(dataset)

    def obstacle_to_getitems(self) -> str | None:
        """Ask in another process, since a read may move a generator of the dataset's own."""
        for kind in self._within_subsets():
            lowest = next(c for c in kind.__mro__ if vars(c).keys() & _READING_METHODS)
            if "__getitems__" not in vars(lowest):
                return f"{lowest.__name__} overrides only __getitem__"
        spread = np.linspace(0, len(self._dataset) - 1, _TRIED_SAMPLES - 1).astype(np.int64)
        # Out of order and with a repeat, as a __getitems__ for HDF5 may sort or merge them.
        spread = np.random.default_rng(0).permutation(np.append(spread, 0))
        seed_host(0)
        together = self._dataset.__getitems__(spread.tolist())
        if not nothing_drew(0):
            return _DRAWS
        return None if are_same(together, self.one_by_one(seeded(spread, 0))) else _DIFFERS

    def read(self, chosen: Samples) -> list[Any]:
        samples = self.read_unseeded(chosen) if self.uses_getitems else None
        return self.one_by_one(chosen) if samples is None else samples

    def read_unseeded(self, chosen: Samples) -> list[Any] | None:
        """None if they draw. Samples that draw nothing need no seeds, and can be read together."""
        if self.takes_seeds:
            return None
        indices = chosen.indices.tolist()
        seed_host(0)
        if self.uses_getitems:
            return self._together(indices)
        samples = self._read(indices, indices, lambda _: None)
        return samples if nothing_drew(0) else None

    def one_by_one(self, chosen: Samples) -> list[Any]:
        """Seeding NumPy and `random` can be a fifth of a cheap sample, so it stops if unused.

        Should a later sample draw from them after all, its micro-batch is read again.
        """
        indices, seeds = chosen.indices.tolist(), chosen.seeds.tolist()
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

    def _together(self, indices: list[int]) -> list[Any] | None:
        """One is read alone too, lest it follow the others, as by padding to the longest."""
        self._batches += 1
        place = self._batches % len(indices)
        try:
            samples = list(self._dataset.__getitems__(list(indices)))
        except Exception:  # reading them one by one names the sample
            samples = self._read(indices, indices, lambda _: None)
        (alone,) = self._read([indices[place]], [0], lambda _: None)
        if not nothing_drew(0):
            self.uses_getitems = False
            warnings.warn(f"a dataset's __getitems__ is not used, since {_DRAWS}", stacklevel=1)
            return None
        if len(samples) != len(indices) or not are_same(samples[place], alone):
            self.index_in_hand = indices[place]
            raise Refusal(
                "__getitems__ gives it otherwise than __getitem__, so earlier batches may have "
                "been wrong too. Make the two agree, or remove __getitems__, and start a new run."
            )
        return samples

    def _read(self, indices: list[int], seeds: list[int], seed: Callable[[int], Any]) -> list[Any]:
        dataset, get_sample, samples = self._dataset, self._get_sample, []
        for index, own in zip(indices, seeds, strict=True):
            seed(own)
            self.index_in_hand = index
            samples.append(get_sample(index, own) if get_sample else dataset[index])
        self.index_in_hand = None
        return samples
