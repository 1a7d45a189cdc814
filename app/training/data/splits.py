"""The data's splits, and the model's sizes that can be inferred from them (`from_data`)."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from app import terminal
from app.config.schema import Component, Config
from app.core.distributed.ranks import Ranks
from app.core.loading.batches import with_sample_seeds
from app.core.loading.forking import call_in_fork, try_in_fork
from app.core.loading.order.epochs import BatchSamplerEpochs
from app.core.loading.readers.iterable import MAX_COUNTED_SAMPLES, IterableReader
from app.core.loading.readers.reader import Reader
from app.core.notices import Notices
from app.core.seeding import derive, generator_states, seed_host
from app.errors import Refusal, join_names
from app.runs.provenance.data_files import noting_opened_files
from app.runs.provenance.origin import DataOrigin
from app.training.data.parts import DataParts

T = TypeVar("T")


class Splits:
    """Builds the data, and holds a reader and the size of each of its sets."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        before = generator_states()
        with noting_opened_files() as self.opened_files:
            parts = DataParts(config, ranks)
        # Whether building the data draws random numbers, as a random split does.
        self.follows_seed = generator_states() != before
        self.origin = DataOrigin()  # rank 0 fills it in
        self.changed_files: list[str] = []  # data files that differ from the run's stored origin
        self.first_train = parts.datasets["train"]  # a reader may build an iterable one again
        self.epoch_setter = parts.epoch_setter
        collates = parts.collate
        if not isinstance(collates, Mapping):
            collates = dict.fromkeys(parts.datasets, collates)
        self.readers = {
            key: _reader(key, dataset, collates.get(key), config, ranks)
            for key, dataset in parts.datasets.items()
        }
        train = self.readers["train"]
        self.is_iterable = isinstance(train, IterableReader)
        self._may_be_huge = self.is_iterable or config.dataloader.shuffle == "shards"
        # An iterable `train` is counted only if the run needs that.
        self.train_size = (
            train.stated_length if isinstance(train, IterableReader) else len(train.dataset)
        )
        self.scored_sizes = {
            key: reader.length if isinstance(reader, IterableReader) else len(reader.dataset)
            for key, reader in self.readers.items()
            if key != "train"
        }
        self.sizes: dict[str, int | None] = {"train": self.train_size, **self.scored_sizes}
        self.built = parts.built
        # These settings come from a Lightning data module's own loaders.
        self.loader_settings: dict[str, Any] = getattr(self.built, "loader_settings", {})
        self.eval_batch_sizes: dict[str, Any] = getattr(self.built, "eval_batch_sizes", {})
        self.unscored: set[str] = set()  # splits for which the task has no step
        self.notices, self.sampler = parts.notices, parts.sampler
        self.batch_sampler = parts.batch_sampler
        self.has_sampler = parts.sampler is not None or parts.batch_sampler is not None
        self.batch_sampler_epochs: BatchSamplerEpochs | None = None
        if parts.batch_sampler is not None:
            self.batch_sampler_epochs = BatchSamplerEpochs(
                parts.datasets["train"], parts.batch_sampler, config.seed
            )
        # Whether workers may be forked later. They must not inherit files that a read here opens.
        self.may_fork = config.dataloader.num_workers != 0 or config.mode in ("tune", "profile")
        # Each timed trial takes an epoch of its own, so that none reads what another has cached.
        self.untimed_epochs = itertools.repeat(0) if self.is_iterable else itertools.count()

    def with_loader_settings(self, config: Config) -> Config:
        """Fill in the settings that the user has left to a data module's training loader."""
        taken = {key: v for key, v in self.loader_settings.items() if key in config.of_loader}
        if (own := getattr(self.built, "num_workers_of_loader", 0)) and not self.may_fork:
            self.notices.append(
                f"the loader's num_workers={own} is ignored; set dataloader.num_workers instead"
            )
        return config.with_dataloader(**taken)

    def class_names(self) -> list[str] | None:
        names = getattr(self.readers["train"].dataset, "classes", None)
        return names if isinstance(names, list) and all(type(n) is str for n in names) else None

    def largest_scored(self) -> int:
        """Return the size of the largest set other than `train`, or 0 if there is none."""
        return max(self.scored_sizes.values(), default=0)

    def state_dict(self) -> dict[str, int | None]:
        return self.sizes

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        """Refuse to continue a run if the size of any set has changed."""
        if state != self.sizes:
            files = f" ({join_names(self.changed_files)})" if self.changed_files else ""
            raise Refusal(
                f"the data has changed in size, from {state} to {self.sizes}{files}, so the steps "
                "would see different samples. Restore the data, or start a run under a new name."
            )

    def on_device_readers(self) -> list[Reader]:
        """Return the readers whose dataset asks to be kept on the device."""
        return [r for r in self.readers.values() if getattr(r.dataset, "on_device", False)]

    def _read_isolated(self, read: Callable[[], T]) -> T:
        """Call `read`, in a child process if later workers could inherit the files it opens."""
        # Data on a GPU has no file to open, and a fork could not reach it.
        return call_in_fork(read) if self.may_fork and not self.on_device_readers() else read()

    def example(self) -> Any:
        """Return a batch of the first two training samples."""
        train = self.readers["train"]
        return self._read_isolated(lambda: train.read_or_raise(train.first_samples(2)))

    def with_learned_sizes(self, model: Component, task: object) -> Component:
        """Return the model's arguments, with each `from_data` replaced by a value from the data."""
        learned: Component = {}
        if model.get("input_shape") == "from_data":
            learned["input_shape"] = list(_inputs_and_targets(self.example())[0].shape[1:])
        if model.get("outputs") == "from_data":
            learned["outputs"] = self._outputs(task)
        dataset = self.readers["train"].dataset
        for key in [k for k, value in model.items() if value == "from_data" and k not in learned]:
            if not hasattr(dataset, key):
                raise Refusal(
                    f"model.{key} is `from_data`, but data.train has no attribute `{key}`. Give a "
                    "value, or choose the data that goes with this model."
                )
            learned[key] = getattr(dataset, key)
        return model | learned

    def _outputs(self, task: object) -> int:
        """Return the size of a continuous target, or else the number of classes."""
        targets = _inputs_and_targets(self.example())[1]
        if targets.is_floating_point() or getattr(task, "continuous_targets", False):
            return targets[0].numel()
        if classes := getattr(self.readers["train"].dataset, "classes", None):
            return len(classes)
        return self._class_count_from_labels

    @functools.cached_property
    def _class_count_from_labels(self) -> int:
        """The highest label in `train` plus one. Finding it reads every training sample."""
        size, read = self.train_size, self.readers["train"].read_or_raise
        if size is None or (self._may_be_huge and size > MAX_COUNTED_SAMPLES):
            raise Refusal(
                "model.outputs is `from_data`, which would read all of data.train to find its "
                "highest label. Give a count, or give the dataset a list `classes`."
            )
        parts = (
            with_sample_seeds(np.arange(n, min(n + 256, size)), 0) for n in range(0, size, 256)
        )
        highest = (int(_inputs_and_targets(read(part))[1].max()) for part in parts)
        return 1 + self._read_isolated(lambda: max(highest))


def _reader(key: str, dataset: Any, collate: Any, config: Config, ranks: Ranks) -> Reader:
    def build_again() -> Any:
        seed_host(derive(config.seed, "data"))
        return DataParts(config, Ranks()).datasets[key]

    split = key.replace("/", ".")
    if isinstance(dataset, IterableDataset):
        return IterableReader(
            dataset, collate, split, config.seed, ranks, build_again, terminal.notice
        )
    return map_style_reader(dataset, collate, split, config)


def map_style_reader(dataset: Any, collate: Any, name: str, config: Config) -> Reader:
    """Return the reader of a dataset that is indexed, for the built-in loop or for a script."""
    reader = Reader(dataset, collate, name)
    # A worker cannot reach the run's notices, so a reader's own become Python's warnings.
    reader.samples.notices = Notices(config.safeguards)
    reader.samples.notices.show_with(warnings.warn)
    has_getitems = reader.reads_samples and reader.samples.has_getitems()
    if has_getitems and try_in_fork(reader.has_ready_batches, fallback=False):
        reader.read_ready_batches()
    return reader


def _inputs_and_targets(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if not (is_pair and all(isinstance(part, torch.Tensor) for part in batch)):
        raise Refusal(
            "the model's sizes are `from_data`, which needs batches of two tensors, (inputs, "
            "targets). Set model.input_shape and model.outputs, or bring your own model."
        )
    return batch[0], batch[1]
