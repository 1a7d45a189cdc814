"""A dataset's samples, each as it is when it is read alone under its own seed."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from app.config.optional_methods import optional_method
from app.loading.batches import Samples, seeded
from app.runtime.fingerprints import tensor_bytes
from app.runtime.seeding import nothing_drew, only_torch_drew, seed_host

_TRIED_SAMPLES = 16
_DRAWS = "its samples draw random numbers"
_DIFFERS = "it gives other samples than __getitem__"


class SampleReader:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._get_sample = optional_method(dataset, "get_sample")
        self.takes_seeds = self._get_sample is not None
        self._needs_torch_alone: bool | None = None
        self.uses_getitems = False  # until `obstacle_to_getitems` has found none
        self.index_in_hand: int | None = None  # after an error, the sample that raised it

    def has_getitems(self) -> bool:
        dataset = self._dataset
        while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
            dataset = dataset.dataset
        return not self.takes_seeds and callable(getattr(type(dataset), "__getitems__", None))

    def obstacle_to_getitems(self) -> str | None:
        """Ask in another process, since a read may move a generator of the dataset's own."""
        spread = np.linspace(0, len(self._dataset) - 1, _TRIED_SAMPLES).astype(np.int64)
        seed_host(0)
        together = self._dataset.__getitems__(spread.tolist())
        if not nothing_drew(0):
            return _DRAWS
        return None if are_same(together, self.one_by_one(seeded(spread, 0))) else _DIFFERS

    def read(self, chosen: Samples) -> list[Any]:
        samples = self.unless_they_draw(chosen) if self.uses_getitems else None
        return self.one_by_one(chosen) if samples is None else samples

    def unless_they_draw(self, chosen: Samples) -> list[Any] | None:
        """Samples that draw nothing need no seeds, and can be read together."""
        if self.takes_seeds:
            return None
        indices = chosen.indices.tolist()
        seed_host(0)
        if self.uses_getitems and (samples := self._together(chosen)) is not None:
            return samples if nothing_drew(0) else self._give_up_getitems(_DRAWS)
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

    def _together(self, chosen: Samples) -> list[Any] | None:
        """One is read alone too, lest it follow the others, as by padding to the longest."""
        indices = chosen.indices.tolist()
        try:
            samples = list(self._dataset.__getitems__(indices))
            is_sound = len(samples) == len(indices) and are_same(
                samples[0], self._dataset[indices[0]]
            )
        except Exception:  # reading them one by one names the sample
            return None
        return samples if is_sound else self._give_up_getitems(_DIFFERS)

    def _give_up_getitems(self, reason: str) -> Any:
        self.uses_getitems = False
        warnings.warn(f"a dataset's __getitems__ is no longer used, since {reason}", stacklevel=1)

    def _read(self, indices: list[int], seeds: list[int], seed: Callable[[int], Any]) -> list[Any]:
        dataset, get_sample, samples = self._dataset, self._get_sample, []
        for index, own in zip(indices, seeds, strict=True):
            seed(own)
            self.index_in_hand = index
            samples.append(get_sample(index, own) if get_sample else dataset[index])
        self.index_in_hand = None
        return samples


def are_same(one: Any, other: Any) -> bool:
    """In their types, their layouts and every bit."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        layouts = [(t.dtype, t.shape, t.is_sparse or t.stride()) for t in (one, other)]
        return layouts[0] == layouts[1] and bytes(tensor_bytes(one)) == bytes(tensor_bytes(other))
    if isinstance(one, Mapping):
        return list(one) == list(other) and all(are_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_same, one, other))
    if isinstance(one, str | bytes | int | set | frozenset):
        return bool(one == other)
    if hasattr(one, "__dict__") and any(isinstance(v, Tensor) for v in vars(one).values()):
        return are_same(vars(one), vars(other))  # a tensor's pickle holds its address
    return pickle.dumps(one) == pickle.dumps(other)
