"""The safeguard against a hook, task or callback that changes what the data gives.

Workers, the cache and a continued run would each see such a change at another step, or never.

Changed attributes prove nothing, since reading may open a file or fill a memo. They only prompt a
trial: a fork reads the same samples with the same seeds again, and draws the same epochs.
"""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.fingerprints import changed, changed_in_both
from app.core.loading.batches import with_sample_seeds
from app.core.loading.forking import try_in_fork
from app.core.loading.order.epochs import Sampler, drawn_indices
from app.core.loading.readers.iterable import IterableReader, checksum
from app.core.loading.readers.reader import Reader
from app.errors import OWN_LOOP
from app.safeguards.inner_state import fingerprints_within, own_attributes
from app.training.data.splits import Splits

# For each set or sampler, a checksum of each group of samples or each epoch. None if that failed.
Checksums = dict[str, list[int | None]]

# A trial reads up to the first of these numbers of a set's samples within a second, and then up to
# the second within a twentieth.
_FEW_SAMPLES, _MOST_SAMPLES = 64, 2**16
# Checks that can be left out take up to this many seconds, plus this share of the run's time.
_FREE_SECONDS, _SHARE_OF_TIME = 1.0, 0.02
_ADVICE = (
    "Workers, the cache and a continued run would not see the same data. Make the change in the "
    "training dataset's set_epoch(epoch), or in a sampler that depends only on the epoch. If it "
    "depends on the model, change or weight the batch in the task, or change the data in "
    f"{OWN_LOOP}."
)


class DataWatch:
    """Stops the run if `train`, `val` or the sampler no longer gives what it gave.

    Rank 0 does the work. The methods that check are collectives.
    """

    def __init__(self, splits: Splits, runtime: Runtime, seed: int, last_epoch: int) -> None:
        self._splits, self._runtime, self._seed = splits, runtime, seed
        self._epochs = sorted({0, last_epoch})
        self._readers = {
            f"data.{reader.split}": reader
            for key, reader in splits.readers.items()
            if key.partition("/")[0] in ("train", "val") and not isinstance(reader, IterableReader)
        }
        samplers = {"data.sampler": splits.sampler, "data.batch_sampler": splits.batch_sampler}
        self._samplers = {name: each for name, each in samplers.items() if each is not None}
        self._began, self._seconds_spent = time.monotonic(), 0.0
        self._is_on = runtime.ranks.is_main
        self._stream_state: dict[str, object] = {}
        self.accept()

    def accept(self) -> None:
        """Take the data as it is now for what later checks must find."""
        if not self._is_on:
            return
        self._state = self._fingerprints()
        unknown: Checksums = {name: [None] for name in [*self._readers, *self._samplers]}

        def first_trial() -> tuple[Checksums, set[str]]:
            return self._trial(), set(changed(self._state, self._fingerprints()))

        self._checksums, self._changed_by_reading = try_in_fork(first_trial, (unknown, set[str]()))
        self._remembers_draws: set[str] = set()
        if self._changed_by_reading:
            self._remembers_draws = try_in_fork(self._sets_that_remember_draws, set[str]())

    def check(self, with_trial: bool = False, at_any_cost: bool = False) -> None:
        """Check the data. `with_trial` also finds a change that no attribute shows."""
        problem, began = None, time.monotonic()
        allowed = _FREE_SECONDS + _SHARE_OF_TIME * (began - self._began)
        if self._is_on and (at_any_cost or self._seconds_spent < allowed):
            problem = self._find_change(with_trial)
            self._seconds_spent += time.monotonic() - began
        self._report(problem)

    def after_stream_was_read(self) -> None:
        """Note the state of an iterable `train`, which cannot be read again for a trial."""
        if self._is_on:
            self._stream_state = self._stream_fingerprints()

    def before_stream_is_read(self) -> None:
        """Check that an iterable `train` is as the last read has left it."""
        now = self._stream_fingerprints() if self._is_on else {}
        paths, self._stream_state = changed_in_both(self._stream_state, now), {}
        self._report(f"{paths[0]} has been changed during the run" if paths else None)

    def _report(self, problem: str | None) -> None:
        if problem := self._runtime.ranks.broadcast(problem):
            self._is_on = False
            self._runtime.notices.stop(f"{problem}. {_ADVICE}", kind="data changes")

    def _find_change(self, with_trial: bool) -> str | None:
        before, self._state = self._state, self._fingerprints()
        overwritten = changed_in_both(before, self._state)
        paths = [
            path
            for path in dict.fromkeys(overwritten + changed(before, self._state))
            if path not in self._changed_by_reading
        ]
        if not (paths or with_trial):
            return None
        now: Checksums = {}
        if any(each != [None] for each in self._checksums.values()):
            now = try_in_fork(partial(self._trial, self._checksums), now)
        if not now:  # a fork that hangs takes a minute to fail, so make no more
            self._checksums = {name: [None] for name in self._checksums}
        for name in self._checksums:
            own = [path for path in paths if path.startswith(f"{name}.")]
            if _differ(self._checksums[name], now.get(name, [])):
                is_repeatable = self._is_repeatable(name, now)
                is_own_doing = name in self._remembers_draws and set(own).isdisjoint(overwritten)
                if is_repeatable and is_own_doing:
                    self._runtime.notices.warn(
                        f"{name} gives other samples once it has been read, as with a cache of "
                        "augmented samples, so workers and a continued run will not see the same "
                        "data; cache only what is not random",
                        kind="data keeps state",
                    )
                elif is_repeatable:
                    what = "order" if name in self._samplers else "samples"
                    cause = f", since {(own or paths)[0]} has changed" if paths else ""
                    return f"the {what} of {name} changed during the run{cause}"
                self._checksums[name] = [None]
            if self._checksums[name] == [None] and (own := [p for p in own if p in overwritten]):
                self._runtime.notices.warn(
                    f"{own[0]} has changed during the run. If that changes what {name} gives, "
                    "workers, the cache and a continued run will not see the same data",
                    kind="data may change",
                )
        return None

    def _sets_that_remember_draws(self) -> set[str]:
        """Name the sets whose samples differ once they have been read with other seeds."""
        for name, reader in self._readers.items():
            _sample_checksums(reader, self._checksums[name], seed=1)
        now = self._trial(self._checksums)
        return {name for name in self._readers if _differ(self._checksums[name], now[name])}

    def _is_repeatable(self, name: str, now: Checksums) -> bool:
        """Tell whether further trials agree, as they do not if the data has its own generator."""
        again: list[Checksums] = try_in_fork(lambda: [self._trial(now), self._trial(now)], [])
        return not any(_differ(now[name], each[name]) for each in again)

    def _trial(self, like: Checksums | None = None) -> Checksums:
        """Read samples and draw epochs, as many as `like` has. Call it in a fork."""
        found = {
            name: _sample_checksums(reader, like[name] if like else None)
            for name, reader in self._readers.items()
        }
        for name, sampler in self._samplers.items():
            found[name] = [_or_none(partial(self._order_checksum, sampler))]
        return found

    def _order_checksum(self, sampler: Sampler) -> int:
        dataset = self._splits.readers["train"].dataset
        return checksum([drawn_indices(sampler, dataset, self._seed, n) for n in self._epochs])

    def _fingerprints(self) -> dict[str, object]:
        datasets = {name: reader.dataset for name, reader in self._readers.items()}
        collates = {f"{name}.collate": reader.collate for name, reader in self._readers.items()}
        # Comparing what is on a GPU would make the step wait for it.
        held = (value for each in datasets.values() for value in own_attributes(each).values())
        on_gpu = [value for value in held if isinstance(value, Tensor) and not value.is_cpu]
        return fingerprints_within(datasets | collates | self._samplers, on_gpu)

    def _stream_fingerprints(self) -> dict[str, object]:
        # The reader may have built a new copy, while a hook still holds the first one.
        copies = (self._splits.first_train, self._splits.readers["train"].dataset)
        if copies[0] is copies[1]:
            return fingerprints_within({"data.train": copies[0]})
        first, current = (fingerprints_within({"data.train": each}) for each in copies)
        return {path: (first.get(path), value) for path, value in current.items()}


def _sample_checksums(
    reader: Reader, like: list[int | None] | None, seed: int = 0
) -> list[int | None]:
    """Read ever larger groups of a set's samples: as many as `like` has, or as time allows."""
    reader.cache = None
    length, began = len(reader.dataset), time.monotonic()
    indices = np.random.default_rng(0).choice(length, min(length, _MOST_SAMPLES), replace=False)
    samples, start = with_sample_seeds(indices, seed), 0
    found: list[int | None] = []
    while start < len(samples):
        seconds = 1.0 if start < _FEW_SAMPLES else 0.05
        if len(found) == len(like) if like else time.monotonic() - began > seconds:
            break
        group = samples[start : start + min(max(4, start), 256)]
        found.append(_or_none(lambda: _batch_checksum(reader.read_or_raise(group))))  # noqa: B023
        start += len(group)
    return found if any(each is not None for each in found) else [None]


def _batch_checksum(batch: Any) -> int:
    """Take pandas' column names by their values, since their attributes hold a cache."""
    if isinstance(batch, Mapping) and (pandas := sys.modules.get("pandas")):
        batch = [list(each) if isinstance(each, pandas.Index) else each for each in batch.values()]
    return checksum([batch])


def _or_none(read: Callable[[], Any]) -> Any:
    """Return what `read` gives, or None if it fails. Training itself reports a bad sample."""
    with suppress(Exception):
        return read()
    return None


def _differ(one: list[int | None], other: list[int | None]) -> bool:
    return any(None not in pair and pair[0] != pair[1] for pair in zip(one, other, strict=False))
