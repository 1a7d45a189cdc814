"""A rank's batches, by their position in the run."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from app.checkpoints.stored import Stateful
from app.config.schema import Config, Train
from app.errors import Failure, describe
from app.loading.bad_samples import BadSample
from app.loading.batches import (
    GlobalBatch,
    HeldInputs,
    LocalBatch,
    MicroBatch,
    Samples,
    seeded,
    split_at,
    split_batch,
    split_evenly,
)
from app.loading.epochs import Epochs, ListedEpochs, OneBatch
from app.loading.iterable_epochs import IterableEpochs
from app.loading.iterables import IterableReader
from app.loading.loader import Loader
from app.loading.shard_order import ShardEpochs
from app.loading.shard_use import keep_shards_open
from app.loading.shortcuts import cache_notices
from app.loading.splits import Splits
from app.runtime.memory import PassOutOfMemory
from app.runtime.plain import Runtime
from app.runtime.seeding import derive
from app.runtime.signals import CutShort


class Length(NamedTuple):
    """Of a run. A last epoch that is cut short counts."""

    steps: int
    epochs: int | None  # unknown for an IterableDataset that is not counted


class DataLoaders:
    def __init__(
        self, config: Config, splits: Splits, runtime: Runtime, auto_sizes: Iterable[str] = ()
    ) -> None:
        """`auto_sizes` are the keys of `dataloader` whose sizes `auto` has found."""
        self.splits, self._runtime, self.auto_sizes = splits, runtime, list(auto_sizes)
        self.by_split: dict[str, Loader] = {}
        self._stream: Iterator[LocalBatch] = iter(())
        self._next_step: int | None = None  # the one that the stream has next
        self._readable: MicroBatch | None = None
        self.failure: BadSample | None = None  # which the other ranks have yet to hear of
        self._moves_batches = True
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.close()
        device = self._runtime.device
        self.config = config
        self.epochs = OneBatch(self._epochs()) if config.debug.overfit else self._epochs()
        is_counted = not isinstance(self.epochs, IterableEpochs) or self.epochs.is_counted
        self.steps_per_epoch = self.epochs.first_step(1) if is_counted else None
        self.total_steps = config.train.max_steps or self.epochs.first_step(config.train.epochs)
        keep_shards_open(self.splits, config, self._runtime)
        for reader in self.splits.willing_to_move():
            reader.keep_on(torch.device("cpu") if config.dataloader.workers else device)
        self._make_loaders()

    def keep_batches_on_host(self) -> None:
        """Leave it to the task to move batches to the device. Call it before any batch is read."""
        self._moves_batches = False
        self._make_loaders()

    def _make_loaders(self) -> None:
        device = self._runtime.device if self._moves_batches else torch.device("cpu")
        readers = self.splits.readers.items()
        self.by_split = {name: Loader(reader, self.config, device) for name, reader in readers}

    def _epochs(self) -> Epochs:
        config, splits, reader = self.config, self.splits, self.splits.readers["train"]
        if isinstance(reader, IterableReader):
            return IterableEpochs(config, reader, self._runtime)
        if splits.sampled_epochs:
            return splits.sampled_epochs
        if config.dataloader.shuffle == "shards" and splits.sampler is None:
            return ShardEpochs(config, reader.dataset)
        return ListedEpochs(config, reader.dataset, splits.sampler, self._runtime.notices)

    def stateful_parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {"data_sizes": self.splits, "found_sizes": self}
        return parts | (
            {"iterable": self.epochs} if isinstance(self.epochs, IterableEpochs) else {}
        )

    def length(self, train: Train) -> Length:
        steps = train.max_steps or self.epochs.first_step(train.epochs)
        return Length(steps, self.steps_per_epoch and self.epochs.epoch_of(steps - 1) + 1)

    def ends_an_epoch(self, steps_done: int) -> bool:
        return steps_done == self.epochs.first_step(self.epochs.epoch_of(steps_done - 1) + 1)

    def train_batch(self, step: int) -> LocalBatch:
        """Of any step. Consecutive steps share a stream, in which workers can read ahead."""
        if step != self._next_step:
            self._stream = self._train_batches(step)
        self._next_step = step + 1
        batch = next(self._stream)
        if self.config.dataloader.cache:
            self._runtime.notices.add(*cache_notices(self.splits.readers))
        batch.inputs = map(self._training_inputs, batch.micro_batches, batch.inputs)
        return batch

    def hold(self, batch: LocalBatch) -> LocalBatch:
        """With all its inputs read, so that it can be run again. Every rank must ask."""
        inputs = HeldInputs(list(batch.inputs))
        if self._runtime.ranks.all_reduce_max([self.failure is not None])[0]:
            self._runtime.ranks.raise_first(self.failure)
        return replace(batch, inputs=inputs)

    def sets_of(self, split: str) -> list[str]:
        """What is scored as `val` or `test`: nothing, the split itself, or its named sets."""
        if self.config.debug.overfit and self.config.mode != "predict":
            return ["val"] if split == "val" and split not in self.splits.unscored else []
        keys = [key for key in self.by_split if key.partition("/")[0] == split]
        return [] if split in self.splits.unscored else keys

    def scored_batches(self, key: str, in_global_batches: bool) -> Iterator[LocalBatch]:
        """All that is scored of a set. Usually it is one batch of many micro-batches."""
        config, ranks = self.config, self._runtime.ranks
        if config.debug.overfit:
            loader, samples = self.by_split["train"], next(self.epochs.rest_of_epoch(0))[:]
        else:
            loader = self.by_split[key]
            samples = seeded(np.arange(self.splits.scored_sizes[key]), config.seed, key)
        (size, evenly), batch_size = self._eval_cuts(key), config.dataloader.batch_size
        if config.debug.eval_batches:
            samples = samples[: config.debug.eval_batches * batch_size]
        if isinstance(size, list):  # of the batches that a data module's batch sampler makes
            starts = [n for n in itertools.accumulate(size, initial=0) if n < len(samples)]
            batch = split_at(samples, starts, ranks, derive(config.seed, key))
            return self._load_scored(loader, [batch])
        cuts = [(samples, derive(config.seed, key))]
        if in_global_batches:
            starts = list(range(0, len(samples), batch_size))
            cuts = [(samples[n : n + batch_size], derive(config.seed, key, n)) for n in starts]
        return self._load_scored(loader, (split_batch(p, size, ranks, s, evenly) for p, s in cuts))

    def predicted_batches(self, key: str) -> Iterator[LocalBatch]:
        """Each has one micro-batch for each rank, and none holds the whole set's indices."""
        ranks, seed, count = self._runtime.ranks, self.config.seed, self.splits.scored_sizes[key]
        size = self._eval_cuts(key)[0]

        def batch_from(start: int) -> LocalBatch:
            indices = np.arange(start, min(start + size * ranks.size, count))
            seeds = np.array([derive(seed, "predict", n) >> 1 for n in indices.tolist()])
            batch = split_batch(Samples(indices, seeds), size, ranks, 0, evenly=False)
            # Numbered and seeded by their place in the whole set, whatever the ranks.
            places = [start // size + each.place for each in batch.micro_batches]
            batch.micro_batches = [
                replace(each, place=place, seed=derive(seed, "predict pass", place))
                for each, place in zip(batch.micro_batches, places, strict=True)
            ]
            return batch

        starts = range(0, count, size * ranks.size)
        return self._load_scored(self.by_split[key], map(batch_from, starts))

    def _eval_cuts(self, key: str) -> tuple[Any, bool]:
        """The size, and whether to cut evenly. A data module's are cut as its loader would."""
        own = self.splits.eval_batch_sizes.get(key)
        is_grouped = isinstance(own, list) and self.config.is_lightning()
        if is_grouped or (isinstance(own, int) and not self.config.dataloader.eval_batch_size):
            return own, False
        return self.config.eval_batch_size(self._runtime.ranks.size), True

    def _load_scored(self, loader: Loader, batches: Iterable[LocalBatch]) -> Iterator[LocalBatch]:
        for batch in loader.load(batches):
            yield replace(batch, inputs=map(self._scored_inputs, batch.inputs))

    def micro_batch_size(self, batch_size: int) -> int:
        """For a batch sampler's batches, it follows from each one's size, unless it is pinned."""
        config = self.config
        if self.splits.sampled_epochs and not config.exact:
            config = config.with_dataloader(batch_size=batch_size)
        return config.micro_batch_size(self._runtime.ranks.size)

    def as_it_runs(self) -> Config:
        """The config with the sizes in use. Of a batch sampler's, the first epoch's largest."""
        if not self.splits.sampled_epochs:
            return self.config
        return self.config.with_dataloader(
            batch_size=self.epochs.batch_size,
            micro_batch_size=self.micro_batch_size(self.epochs.batch_size),
            eval_batch_size=self.config.eval_batch_size(self._runtime.ranks.size),
        )

    def shrink_or_raise(self, error: PassOutOfMemory) -> None:
        """Halve the size that ran out of memory, if it was `auto`, for another try."""
        follows_auto = error.key == "eval_batch_size" and not self.config.dataloader.eval_batch_size
        is_auto = error.key in self.auto_sizes or (follows_auto and self.auto_sizes)
        can_be_redone = error.can_be_redone and self._runtime.survives_a_failed_pass
        if not (is_auto and error.size > 1 and can_be_redone):
            raise error
        half = math.ceil(error.size / 2)
        self.config, self._next_step = self.config.with_dataloader(**{error.key: half}), None
        if error.key not in self.auto_sizes:
            self.auto_sizes.append(error.key)
        self._runtime.notices.add(
            f"a pass of {error.size} samples ran out of memory, and is done again with "
            f"dataloader.{error.key}={half}"
        )

    def state_dict(self) -> dict[str, int]:
        """The batch sizes that `auto` found. The position follows from the step."""
        return {key: getattr(self.config.dataloader, key) for key in self.auto_sizes}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """`auto` has already begun from these sizes, and kept those that still fit."""

    def close(self) -> None:
        self._stream, self._next_step = iter(()), None
        for loader in self.by_split.values():
            loader.close()

    def _training_inputs(self, micro_batch: MicroBatch, inputs: Any) -> Any:
        """A rank with a bad sample finishes its passes on other inputs, so that all can save."""
        if not isinstance(inputs, BadSample):
            self._readable = self._readable or micro_batch
            return inputs
        if self._runtime.ranks.size == 1 or self._readable is None:
            raise inputs
        self.failure = self.failure or inputs
        stand_in = self.by_split["train"].read_now(self._readable)
        if isinstance(stand_in, BadSample):
            raise Failure(describe(inputs))  # not on all ranks, so there is no saving
        return stand_in

    def _scored_inputs(self, inputs: Any) -> Any:
        runtime, failure = self._runtime, inputs if isinstance(inputs, BadSample) else None
        runtime.heartbeat()
        has_failed, signal = runtime.ranks.all_reduce_max(
            [failure is not None, runtime.stop.overdue_signal()]
        )
        if has_failed:
            runtime.ranks.raise_first(failure)
        if signal:
            runtime.stop.signal = signal
            raise CutShort
        return inputs

    def _train_batches(self, first: int) -> Iterator[LocalBatch]:
        config, total = self.config, self.total_steps

        def epochs() -> Iterator[Iterator[LocalBatch]]:
            begin = first
            while begin < total:
                batches = self.epochs.rest_of_epoch(begin)
                steps = zip(range(begin, total), batches, strict=False)
                yield (self._local_batch(samples, step) for step, samples in steps)
                begin = self.epochs.first_step(self.epochs.epoch_of(begin) + 1)

        # Workers that stay read on into the next epoch, so that it does not begin with a wait.
        # Under debug=overfit, validation needs them in between.
        persist = config.dataloader.persistent_workers and not config.debug.overfit
        for stream in [itertools.chain.from_iterable(epochs())] if persist else epochs():
            yield from self.by_split["train"].load(stream)

    def _local_batch(self, samples: GlobalBatch, step: int) -> LocalBatch:
        ranks, world_size = self._runtime.ranks, self._runtime.placement.world_size
        if self.splits.sampled_epochs and ranks.size < world_size:  # a dry run of one rank's share
            samples = samples[: math.ceil(len(samples) / world_size)]
        return self.split(samples, self.micro_batch_size(len(samples)), step)

    def split(self, samples: GlobalBatch, micro_batch_size: int, step: int) -> LocalBatch:
        """A training step's batch."""
        runtime, count = self._runtime, math.ceil(len(samples) / micro_batch_size)
        if isinstance(self.epochs, ShardEpochs):
            # A short last batch is cut like the others, so that each rank stays in its streams.
            usual = math.ceil(self.epochs.batch_size / micro_batch_size)
            count = max(count, min(usual, len(samples) // 2))
        seed = derive(self.config.seed, "step", step)
        return split_evenly(samples, count, runtime.ranks, seed, runtime.is_exactly_sharded)
