"""Looking through the datasets that wrap others, and calling `set_epoch` on those that have it."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from app.core.loading.readers.reader import one_thread
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_host
from app.core.system.heartbeat import heartbeat


def inner_datasets(dataset: Any) -> list[Any]:
    """Return the datasets that this one holds, in its attributes or in a list or dict of them."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset):
        return list(dataset.datasets)
    found = []
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, dict):
            value = value.values()
        elif not isinstance(value, list | tuple):
            value = [value]
        # Only the first item is looked at, since a list may hold millions of file names.
        if isinstance(next(iter(value), None), Dataset):
            found += value
    return found


class EpochSetter:
    """Calls `set_epoch` on a map-style dataset or, if it has none, on the datasets that it wraps.

    Workers see a call only if they are forked after it. The setter is false if it has none to make.
    """

    def __init__(self, dataset: Any, seed: int) -> None:
        self._seed, self.epoch = seed, -1
        found = [] if isinstance(dataset, IterableDataset) else _set_epoch_methods(dataset, set())
        # Wrappers that forward their attributes may all give the method of one dataset.
        self._methods = list(dict.fromkeys(found))

    def __bool__(self) -> bool:
        return bool(self._methods)

    def advance_to(self, epoch: int) -> None:
        """Make the calls for all epochs up to this one that have not had theirs.

        A continued run thus repeats the earlier calls, on which the dataset's state may depend.
        """
        while self.epoch < epoch:
            self.epoch += 1
            for number, set_epoch in enumerate(self._methods):
                seed_host(derive(self._seed, "set_epoch", self.epoch, number))
                with one_thread():
                    set_epoch(self.epoch)
                heartbeat()


def _set_epoch_methods(dataset: Any, seen: set[int]) -> Iterator[Callable[[int], object]]:
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    if set_epoch := optional_method(dataset, "set_epoch"):
        yield set_epoch
        return
    for inner in inner_datasets(dataset):
        yield from _set_epoch_methods(inner, seen)
