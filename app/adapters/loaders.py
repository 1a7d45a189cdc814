"""Present each kind of Lightning's loaders as a `DataLoader` that makes batches from samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from app.adapters.overridden import package_of
from app.core.optional_methods import optional_method
from app.errors import Refusal


def as_batching_loader(given: Any, source: Any, method: str) -> "tuple[DataLoader[Any], bool]":
    """Return such a loader, and whether each of its samples is a ready batch.

    `given` is what the method of this name has returned, and `source` has that method.
    """
    if isinstance(given, list | tuple | Mapping) and given:
        given = package_of(source).utilities.CombinedLoader(given, "max_size_cycle")
    if not isinstance(given, Iterable) or isinstance(given, list | tuple | Mapping):
        raise Refusal(
            f"{type(source).__name__}.{method} returns a {type(given).__name__}. Return a "
            "DataLoader, or another iterable of batches."
        )
    if not isinstance(given, DataLoader):
        is_combined = isinstance(given, package_of(source).utilities.CombinedLoader)
        kind = _SizedBatches if _has_length(given, is_combined) else _Batches
        return DataLoader(kind(given, is_combined), collate_fn=partial(_only_batch, None)), True
    if given.batch_sampler is not None:
        return given, False
    dataset, sampler, collate = given.dataset, given.sampler, partial(_only_batch, given.collate_fn)
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, collate_fn=collate), True
    if not np.ndim(next(iter(sampler), 0)):
        return DataLoader(dataset, sampler=sampler, collate_fn=collate), True
    by_lists = _ReadByLists(dataset, given.collate_fn)
    if type(sampler) is BatchSampler:
        size, drop_last = sampler.batch_size, sampler.drop_last
        return DataLoader(by_lists, size, sampler=sampler.sampler, drop_last=drop_last), False
    return DataLoader(by_lists, batch_sampler=sampler), False


class _ReadByLists(Dataset[Any]):
    """A dataset that gives a whole batch for a list of indices, and so also any part of one."""

    def __init__(self, dataset: Any, convert: Callable[[Any], Any]) -> None:
        self.source, self._convert = dataset, convert

    def __len__(self) -> int:
        return len(self.source)

    def get_batch(self, indices: Tensor, seeds: Tensor) -> Any:
        return self._convert(self.source[indices.tolist()])


class _Batches(IterableDataset[Any]):
    """Any iterable of ready batches."""

    def __init__(self, batches: Any, is_combined: bool) -> None:
        self.batches, self._is_combined = batches, is_combined

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers of the loaders within, as the Trainer does."""
        for loader in self.batches.flattened if self._is_combined else [self.batches]:
            for owner in (loader, getattr(loader, "batch_sampler", None)):
                if set_epoch := optional_method(getattr(owner, "sampler", None), "set_epoch"):
                    set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches:
            yield batch[0] if self._is_combined else batch  # which also gives two indices


class _SizedBatches(_Batches):
    def __len__(self) -> int:
        return len(self.batches)


def _has_length(batches: Any, is_combined: bool) -> bool:
    if not is_combined:
        return isinstance(batches, Sized)
    try:
        return len(iter(batches)) > 0  # it has none before `iter`
    except (NotImplementedError, TypeError):
        return False


def _only_batch(convert: Callable[[Any], Any] | None, batches: list[Any]) -> Any:
    """Collate one ready batch. Only the run's own checks of the data ask for several."""
    converted = list(map(convert, batches)) if convert else batches
    return converted[0] if len(converted) == 1 else converted
