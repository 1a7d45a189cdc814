"""The safeguard against `val` or `test` samples that are trained on, as after two random splits.

It follows indices through `Subset` and its like, down to the datasets that they come from. Samples
that merely are equal do not count, since data may have duplicates.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from app.config.schema import Config
from app.core.loading.batches import Samples
from app.core.loading.forking import try_in_fork
from app.core.loading.order.epochs import drawn_indices
from app.core.loading.readers.iterable import checksum
from app.core.loading.readers.samples import SampleReader
from app.core.loading.wrappers import inner_datasets
from app.core.notices import Notices
from app.safeguards.inner_state import own_attributes
from app.training.data.splits import Splits

Numbers = NDArray[np.int64]
# Gives equal values for two datasets if an index means the same sample in both.
Identify = Callable[[Any], Hashable]
# Pairs of a scored sample's number, in row 0, and its index in some dataset, in row 1.
Pairs = NDArray[np.int64]
_MOST_FOLLOWED, _COMPARED_SAMPLES = 2**18, 16


def warn_of_overlap(splits: Splits, config: Config, notices: Notices) -> None:
    """Add a notice if samples of a validation or test set are also training samples."""
    if not notices.safeguards_are_on or not config.trains() or config.debug.overfit:
        return
    train = splits.readers["train"].dataset
    scored = {
        reader.split: reader.dataset
        for key, reader in splits.readers.items()
        if key.partition("/")[0] in ("val", "test")
        and not (splits.is_iterable or isinstance(reader.dataset, IterableDataset))
        and (_has_subset(train) or _has_subset(reader.dataset))
    }

    def find() -> list[str]:
        drawn = None
        if (sampler := splits.batch_sampler or splits.sampler) is not None:
            drawn = drawn_indices(sampler, train, config.seed, 0)
        found = [_describe(name, dataset, train, drawn) for name, dataset in scored.items()]
        return [text for text in found if text]

    if scored and (found := try_in_fork(find, fallback=None)):
        notices.warn(
            f"data.train overlaps what is scored: it has {' and '.join(found)}, so those scores "
            "are too good. Split the data once, in one `_target_` for all of `data`, or give each "
            "random_split a generator with the same seed",
            kind="overlap",
        )


def _describe(name: str, scored: Any, train: Any, drawn: Numbers | None) -> str | None:
    """Say how many of a set's samples are in `train`. Of a huge set, only some are followed."""
    length = len(scored)
    indices = np.random.default_rng(0).choice(length, min(length, _MOST_FOLLOWED), replace=False)
    sources = list(_down(scored, np.stack([indices, indices])))

    def count(identify: Identify) -> int:
        by_source: dict[Hashable, list[Pairs]] = {}
        identify = _once_for_each(identify)
        for source, pairs in sources:
            by_source.setdefault(identify(source), []).append(pairs)
        numbers, in_train = _up(train, lambda source: by_source.get(identify(source), []))
        return len(np.unique(numbers if drawn is None else numbers[np.isin(in_train, drawn)]))

    # Nothing has to be read if the indices alone keep the two apart.
    if not (most := count(_by_type_and_length)):
        return None
    shared = 0
    for identify in (id, _by_samples, _by_tables):
        if shared < most:
            shared = max(shared, count(identify))
    if not shared:
        return None
    amount = (
        f"{shared:,}" if len(indices) == length else f"about {shared * length // len(indices):,}"
    )
    return f"{amount} of the {length:,} samples of data.{name}"


def _wrapped(dataset: Any) -> Any:
    """Return the one dataset of the same length that this one wraps, as a transform does."""
    inner = inner_datasets(dataset)
    is_map = len(inner) == 1 and hasattr(inner[0], "__len__") and inner[0] is not dataset
    return inner[0] if is_map and len(inner[0]) == len(dataset) else None


def _has_subset(dataset: Any) -> bool:
    if isinstance(dataset, ConcatDataset):
        return any(map(_has_subset, dataset.datasets))
    if isinstance(dataset, Subset):
        return True
    return (inner := _wrapped(dataset)) is not None and _has_subset(inner)


def _down(dataset: Any, pairs: Pairs) -> Iterator[tuple[Any, Pairs]]:
    """Yield each dataset that these indices lead to, with the indices that they have there."""
    numbers, indices = pairs
    if isinstance(dataset, Subset):
        within = np.array([int(dataset.indices[n]) for n in indices.tolist()], np.int64)
        yield from _down(dataset.dataset, np.stack([numbers, within % _length(dataset.dataset)]))
    elif isinstance(dataset, ConcatDataset):
        for part, stop in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = stop - _length(part)
            if (is_in := (start <= indices) & (indices < stop)).any():
                yield from _down(part, np.stack([numbers[is_in], indices[is_in] - start]))
    elif (inner := _wrapped(dataset)) is not None:
        yield from _down(inner, pairs)
    else:
        yield dataset, pairs


def _up(dataset: Any, pairs_of: Callable[[Any], list[Pairs]]) -> Pairs:
    """Return those of the pairs whose samples this dataset has, with their indices in it."""
    if isinstance(dataset, Subset):
        (numbers, within), chosen = _up(dataset.dataset, pairs_of), dataset.indices
        if isinstance(chosen, range):  # which may be too long to list
            places, rest = np.divmod(within - chosen.start, chosen.step)
            is_in = (rest == 0) & (places >= 0) & (places < len(chosen))
            return np.stack([numbers[is_in], places[is_in]])
        table = np.asarray(chosen, np.int64) % _length(dataset.dataset)
        places = np.flatnonzero(np.isin(table, within))
        places, is_in = places[table[places].argsort()], np.isin(within, table[places])
        return np.stack([numbers[is_in], places[np.searchsorted(table[places], within[is_in])]])
    if isinstance(dataset, ConcatDataset):
        parts = zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False)
        return np.hstack([_up(part, pairs_of) + np.array([[0], [start]]) for part, start in parts])
    if (inner := _wrapped(dataset)) is not None:
        return _up(inner, pairs_of)
    return np.hstack([np.empty((2, 0), np.int64), *pairs_of(dataset)])


def _once_for_each(identify: Identify) -> Identify:
    """Remember each dataset's identity. One that cannot be identified equals only itself."""
    known: dict[int, Hashable] = {}

    def identified(source: Any) -> Hashable:
        if id(source) not in known:
            known[id(source)] = id(source)
            with suppress(Exception):
                known[id(source)] = identify(source)
        return known[id(source)]

    return identified


def _by_type_and_length(source: Any) -> Hashable:
    return type(source).__qualname__, len(source)


def _by_samples(source: Any) -> Hashable:
    """Identify a dataset by a few samples. All get one seed, so what is drawn makes them alike."""
    spread = _spread(source)
    samples = SampleReader(source).one_by_one(Samples(spread, np.zeros_like(spread)))
    sums = tuple(checksum([sample]) for sample in samples)
    # Samples that are mostly alike say nothing about where they come from.
    return (len(source), sums) if 2 * len(set(sums)) > len(sums) else id(source)


def _by_tables(source: Any) -> Hashable:
    """Identify a dataset by what it holds, so that two copies may have different transforms."""
    spread, plain, rows = _spread(source).tolist(), [], []
    for name, value in own_attributes(source).items():
        if isinstance(value, str | bytes | int | float | os.PathLike):
            plain.append((name, value))
        elif isinstance(value, list | tuple | np.ndarray | Tensor) and _has_rows(value, source):
            rows.append([value[index] for index in spread])
        elif value is not None and not callable(value):
            plain.append((name, checksum([value])))
    sums = tuple(checksum([row]) for row in zip(*rows, strict=True))
    return (type(source), *plain, sums) if 2 * len(set(sums)) > len(spread) else id(source)


def _has_rows(table: Any, source: Any) -> bool:
    return bool(getattr(table, "ndim", 1)) and len(table) == len(source)


def _length(dataset: Any) -> int:
    """Return the length of a dataset, which torch's type `Dataset` does not declare."""
    return len(dataset)


def _spread(source: Any) -> Numbers:
    return np.unique(np.linspace(0, len(source) - 1, _COMPARED_SAMPLES).astype(np.int64))
