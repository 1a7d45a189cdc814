"""The loaders that give a rank its batches for training, evaluation and prediction."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from app.config.schema import Config, Train
from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.fingerprints import is_audited
from app.core.loading.batches import LocalBatch
from app.core.loading.loader import Loader
from app.core.loading.order.epochs import Epochs, ListedEpochs, OneBatch
from app.core.loading.order.iterable import IterableEpochs
from app.core.loading.order.shards import ShardEpochs
from app.core.loading.readers.iterable import IterableReader
from app.core.loading.train_loader import TrainLoader
from app.core.optional_methods import TRAINING_HOOKS, optional_method
from app.core.system.memory import PassOutOfMemory
from app.errors import OWN_LOOP, Refusal
from app.launch.stopping import Stop
from app.training.data.changes import DataWatch
from app.training.data.shortcuts import cache_notices, keep_shards_open
from app.training.data.splits import Splits

_HOOKS = (*TRAINING_HOOKS, "setup", "before_split", "after_split")


class Length(NamedTuple):
    """The length of a run. A last epoch that is cut short counts as an epoch."""

    steps: int
    epochs: int | None  # unknown for an IterableDataset that is not counted


class DataLoaders:
    """The loaders of all splits, set up as the config says."""

    def __init__(
        self,
        config: Config,
        splits: Splits,
        runtime: Runtime,
        auto_sizes: Iterable[str] = (),
        stop: Stop | None = None,
    ) -> None:
        """Build a loader for each split.

        `auto_sizes` are the keys of `dataloader` whose sizes `auto` has found.
        A signal in `stop` cuts a long evaluation short.
        """
        self.splits, self.runtime, self.auto_sizes = splits, runtime, list(auto_sizes)
        self.stop = stop or Stop()
        self.by_split: dict[str, Loader] = {}
        self.batch_device = runtime.device
        self._watch: DataWatch | None = None
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Close the loaders, and set up the order and the loaders again for this config."""
        self.close()
        device = self.runtime.device
        self.config = config
        self.epochs = OneBatch(self._epochs()) if config.debug.overfit else self._epochs()
        is_counted = not isinstance(self.epochs, IterableEpochs) or self.epochs.is_counted
        self.steps_per_epoch = self.epochs.first_step(1) if is_counted else None
        self.total_steps = config.train.max_steps or self.epochs.first_step(config.train.epochs)
        keep_shards_open(self.splits.readers, config, self.runtime)
        for reader in self.splits.on_device_readers():
            reader.keep_on(torch.device("cpu") if config.dataloader.workers else device)
        self._make_loaders()

    def keep_batches_on_host(self) -> None:
        """Leave it to the task to move batches to the device. Call it before any batch is read."""
        self.batch_device = torch.device("cpu")
        self._make_loaders()

    def _make_loaders(self) -> None:
        config, runtime, settings = self.config, self.runtime, self.config.dataloader
        self.by_split = {
            name: Loader(
                reader,
                self.batch_device,
                settings.workers,
                settings.pin_memory,
                settings.prefetch_factor,
                settings.persistent_workers,
                config.channels_last,
            )
            for name, reader in self.splits.readers.items()
        }
        world_size = runtime.placement.world_size
        # A dry run lowers dataloader.batch_size, which a batch sampler does not obey.
        cuts_batches = self.splits.batch_sampler_epochs and runtime.ranks.size < world_size
        # Under debug=overfit, validation needs the same workers between the epochs.
        ends_each_epoch = config.debug.overfit or self.splits.epoch_setter
        self.train = TrainLoader(
            self.epochs,
            self.by_split["train"],
            runtime,
            config.seed,
            self.total_steps,
            self.micro_batch_size,
            reads_across_epochs=settings.persistent_workers and not ends_each_epoch,
            dry_run_ranks=world_size if cuts_batches else 1,
        )

    def _epochs(self) -> Epochs:
        config, splits, reader = self.config, self.splits, self.splits.readers["train"]
        settings = config.dataloader
        size, drop_last = settings.batch_size, settings.drop_last
        if isinstance(reader, IterableReader):
            needs_length = not config.train.max_steps
            return IterableEpochs(reader, size, self.runtime, drop_last, needs_length)
        if splits.batch_sampler_epochs:
            return splits.batch_sampler_epochs
        if settings.shuffle == "shards" and splits.sampler is None:
            streams, window = settings.streams, settings.shuffle_window
            return ShardEpochs(reader.dataset, size, config.seed, streams, window, drop_last)
        shuffle, notices = settings.shuffle != "none", self.runtime.notices
        epochs = ListedEpochs(
            reader.dataset, size, config.seed, notices, drop_last, shuffle, splits.sampler
        )
        if config.trains():
            epochs.require_memory()
        return epochs

    def stateful_parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {"data_sizes": self.splits, "found_sizes": self}
        if isinstance(self.epochs, IterableEpochs):
            parts["iterable"] = self.epochs
        return parts

    def length(self, train: Train) -> Length:
        steps = train.max_steps or self.epochs.first_step(train.epochs)
        return Length(steps, self.steps_per_epoch and self.epochs.epoch_of(steps - 1) + 1)

    def ends_an_epoch(self, steps_done: int) -> bool:
        return steps_done == self.epochs.first_step(self.epochs.epoch_of(steps_done - 1) + 1)

    def begin_training(self, steps_done: int, task: object) -> None:
        """Bring the data to where the run stands, and watch it if any code may change it."""
        config, splits, runtime = self.config, self.splits, self.runtime
        self.set_epoch_of(max(0, steps_done - 1))
        has_hooks = any(optional_method(task, name) for name in _HOOKS)
        may_change = has_hooks or splits.has_sampler or any(config.callbacks.values())
        if may_change and runtime.notices.safeguards_are_on:
            last_epoch = (self.length(config.train).epochs or 1) - 1
            self._watch = DataWatch(splits, runtime, config.seed, last_epoch)

    def set_epoch_of(self, step: int) -> None:
        """Call the training dataset's `set_epoch`, unless this step's epoch has had its call."""
        setter, splits = self.splits.epoch_setter, self.splits
        if not setter or self.config.debug.overfit or self.epochs.epoch_of(step) <= setter.epoch:
            return
        self.check_unchanged()
        setter.advance_to(self.epochs.epoch_of(step))
        size = len(splits.readers["train"].dataset)
        if size != splits.train_size and not splits.has_sampler:
            raise Refusal(
                f"set_epoch({setter.epoch}) changes the length of data.train from "
                f"{splits.train_size} to {size}, but the run's steps are counted at its start. "
                "Keep the length, and choose each epoch's samples in a data.batch_sampler. Or "
                f"change it in {OWN_LOOP}."
            )
        self.train.restart()
        for loader in self.by_split.values():  # `val` may share a dataset or a transform
            loader.restart_workers()
        if self._watch:
            self._watch.accept()

    def check_unchanged(self, with_trial: bool = False, at_any_cost: bool = False) -> None:
        """Stop the run if the user's code has changed what the data gives. It is a collective."""
        if self._watch:
            self._watch.check(with_trial, at_any_cost)

    def before_step(self, step: int) -> None:
        """Check the data if that is due, and set its epoch. Timed trials do not call this."""
        if self._watch and self._is_check_due(step):
            if self.splits.is_iterable:
                self._watch.before_stream_is_read()
            else:
                self._watch.check()
        self.set_epoch_of(step)

    def _is_check_due(self, steps_done: int) -> bool:
        """Tell whether the last step was audited, or had an epoch's hook around it."""
        if not steps_done:
            return False
        began_an_epoch = steps_done == 1 or self.ends_an_epoch(steps_done - 1)
        # A stream is compared across one step only, so a later check would miss `after_epoch`.
        ended_a_stream = self.splits.is_iterable and self.ends_an_epoch(steps_done)
        return is_audited(steps_done) or began_an_epoch or ended_a_stream

    def train_batch(self, step: int) -> LocalBatch:
        batch = self.train.batch(step)
        if self._watch and self.splits.is_iterable and self._is_check_due(step + 1):
            self._watch.after_stream_was_read()
        if self.config.dataloader.cache:
            self.runtime.notices.add(*cache_notices(self.splits.readers))
        return batch

    def dataset_names(self, split: str) -> list[str]:
        """Return the keys of the sets to run for a split: none, the split, or its named sets."""
        if self.config.debug.overfit and self.config.mode != "predict":
            return ["val"] if split == "val" and split not in self.splits.unscored else []
        keys = [key for key in self.by_split if key.partition("/")[0] == split]
        return [] if split in self.splits.unscored else keys

    def micro_batch_size(self, batch_size: int) -> int:
        """Return the micro-batch size for a global batch of this size.

        `batch_size` matters only with a batch sampler, and only if the micro-batch size is not set.
        """
        config = self.config
        if self.splits.batch_sampler_epochs and not config.exact:
            config = config.with_dataloader(batch_size=batch_size)
        return config.micro_batch_size(self.runtime.ranks.size)

    def effective_config(self) -> Config:
        """Return the config with the batch sizes that are really used.

        With a batch sampler, they are those of the first epoch's largest batch.
        """
        if not self.splits.batch_sampler_epochs:
            return self.config
        return self.config.with_dataloader(
            batch_size=self.epochs.batch_size,
            micro_batch_size=self.micro_batch_size(self.epochs.batch_size),
            eval_batch_size=self.config.eval_batch_size(self.runtime.ranks.size),
        )

    def shrink_or_raise(self, error: PassOutOfMemory) -> None:
        """Halve the size that ran out of memory if `auto` chose it, or else raise the error."""
        follows_auto = error.key == "eval_batch_size" and not self.config.dataloader.eval_batch_size
        is_auto = error.key in self.auto_sizes or (follows_auto and self.auto_sizes)
        can_be_redone = error.can_be_redone and self.runtime.survives_a_failed_pass
        if not (is_auto and error.size > 1 and can_be_redone):
            raise error
        half = math.ceil(error.size / 2)
        self.config = self.config.with_dataloader(**{error.key: half})
        self.train.restart()
        if error.key not in self.auto_sizes:
            self.auto_sizes.append(error.key)
        self.runtime.notices.add(
            f"a pass of {error.size} samples ran out of memory, and is repeated with "
            f"dataloader.{error.key}={half}"
        )

    def state_dict(self) -> dict[str, int]:
        """Return the batch sizes that `auto` found. The step already gives the data's position."""
        return {key: getattr(self.config.dataloader, key) for key in self.auto_sizes}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Do nothing, since `auto` has already started from these sizes and kept those that fit."""

    def close(self) -> None:
        if self.by_split:
            self.train.restart()
        for loader in self.by_split.values():
            loader.close()
