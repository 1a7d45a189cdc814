"""Reading a dataset's samples, so that each is the same as if read alone with its own seed."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from app.core.loading.batches import Samples, with_sample_seeds
from app.core.loading.readers.comparing import are_same
from app.core.notices import Notices
from app.core.optional_methods import optional_method
from app.core.seeding import nothing_drew, only_torch_drew, seed_host

_TRIED_SAMPLES = 16
_READING_METHODS = {"__getitem__", "__getitems__"}
_IS_RANDOM = "its samples draw random numbers"
_DIFFERS = "it gives different samples than __getitem__"


class SampleReader:
    """Reads samples by index, and takes a faster way wherever that gives the same samples."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._get_sample = optional_method(dataset, "get_sample")
        self.takes_seeds = self._get_sample is not None
        self._seeds_only_torch: bool | None = None  # unknown until the first read
        self.uses_getitems = False  # the caller sets it if `obstacle_to_getitems` finds nothing
        self.notices = Notices()  # the caller replaces them to set the safeguards
        self._batches = 0
        self.current_index: int | None = None  # after an error, the sample that raised it

    def has_getitems(self) -> bool:
        *_, innermost = self._dataset_classes()
        return not self.takes_seeds and callable(getattr(innermost, "__getitems__", None))

    def _dataset_classes(self) -> Iterator[type]:
        """Yield the dataset's class and, for a `Subset`, the classes of the datasets inside it."""
        dataset = self._dataset
        yield type(dataset)
        while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
            dataset = dataset.dataset
            yield type(dataset)

    def obstacle_to_getitems(self) -> str | None:
        """Return the reason why `__getitems__` cannot replace `__getitem__`, or None if it can.

        Call it in another process, since a read may advance a generator that the dataset owns.
        """
        for kind in self._dataset_classes():
            overrider = next(c for c in kind.__mro__ if vars(c).keys() & _READING_METHODS)
            if "__getitems__" not in vars(overrider):
                return f"{overrider.__name__} overrides only __getitem__"
        spread = np.linspace(0, len(self._dataset) - 1, _TRIED_SAMPLES - 1).astype(np.int64)
        # Shuffle the indices and repeat one, since a __getitems__ for HDF5 may sort or merge them.
        spread = np.random.default_rng(0).permutation(np.append(spread, 0))
        seed_host(0)
        together = self._dataset.__getitems__(spread.tolist())
        if not nothing_drew(0):
            return _IS_RANDOM
        return (
            None if are_same(together, self.one_by_one(with_sample_seeds(spread, 0))) else _DIFFERS
        )

    def read(self, chosen: Samples) -> list[Any]:
        samples = self.read_unseeded(chosen) if self.uses_getitems else None
        return self.one_by_one(chosen) if samples is None else samples

    def read_unseeded(self, chosen: Samples) -> list[Any] | None:
        """Read samples without seeding each one. Return None if they use random numbers.

        Samples that use none need no seeds, and can be read together with `__getitems__`.
        """
        if self.takes_seeds:
            return None
        indices = chosen.indices.tolist()
        seed_host(0)
        if self.uses_getitems:
            return self._read_with_getitems(indices)
        samples = self._read(indices, indices, lambda _: None)
        return samples if nothing_drew(0) else None

    def one_by_one(self, chosen: Samples) -> list[Any]:
        """Read each sample alone, after seeding the generators with that sample's seed.

        Seeding NumPy and `random` can take a fifth of the time of a cheap sample, so it is skipped
        while they are unused. If a later sample does use them, its micro-batch is read again.
        """
        indices, seeds = chosen.indices.tolist(), chosen.seeds.tolist()
        if self._seeds_only_torch:
            seed_host(0)
            samples = self._read(indices, seeds, torch.default_generator.manual_seed)
            self._seeds_only_torch = only_torch_drew(0)
            if self._seeds_only_torch:
                return samples
        samples = self._read(indices, seeds, seed_host)
        if self._seeds_only_torch is None:
            self._seeds_only_torch = only_torch_drew(seeds[-1])
        return samples

    def _read_with_getitems(self, indices: list[int]) -> list[Any] | None:
        """Read samples with `__getitems__`. Return None if they use random numbers.

        One sample is also read alone, to check that it does not depend on the others, as it would
        if they were padded to the longest.
        """
        self._batches += 1
        position = self._batches % len(indices)
        try:
            samples = list(self._dataset.__getitems__(list(indices)))
        except Exception:  # reading them one by one names the sample
            samples = self._read(indices, indices, lambda _: None)
        (alone,) = self._read([indices[position]], [0], lambda _: None)
        if not nothing_drew(0):
            self.uses_getitems = False
            return None
        if len(samples) != len(indices) or not are_same(samples[position], alone):
            self.current_index = indices[position]
            self.notices.stop(
                "__getitems__ and __getitem__ disagree on a sample, so earlier batches may have "
                "been wrong too. Make the two agree, or remove __getitems__, and start a new run."
            )
            self.current_index, self.uses_getitems = None, False
            return None
        return samples

    def _read(self, indices: list[int], seeds: list[int], seed: Callable[[int], Any]) -> list[Any]:
        dataset, get_sample, samples = self._dataset, self._get_sample, []
        for index, own in zip(indices, seeds, strict=True):
            seed(own)
            self.current_index = index
            samples.append(get_sample(index, own) if get_sample else dataset[index])
        self.current_index = None
        return samples
