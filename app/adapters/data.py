"""Turn a `LightningDataModule` into samerun's data, without ever iterating its DataLoaders."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch.utils import data

from app.adapters.loaders import as_batching_loader
from app.adapters.overridden import is_overridden, package_of
from app.adapters.samplers import EpochSampler, SampledSubset
from app.adapters.trainer import TrainerStandIn
from app.core.fingerprints import changed_in_both
from app.core.notices import Notices
from app.errors import Refusal
from app.safeguards.inner_state import fingerprints_within, own_attributes


def prepare_data(owner: Any, ranks: Any) -> None:
    """Call `owner.prepare_data()` once on each node, while the other ranks wait. Collective.

    With `prepare_data_per_node=False`, only rank 0 calls it.
    """
    if is_overridden(owner, "prepare_data"):
        if ranks.is_main or (ranks.local_rank == 0 and owner.prepare_data_per_node):
            owner.prepare_data()
        ranks.barrier()


class DataModuleAdapter:
    """The datasets, samplers, collate functions and batch sizes of a data module's DataLoaders.

    `source` is the data module, or a LightningModule that has its own loaders. `build_again`
    returns a new copy of it.
    """

    def __init__(
        self,
        source: Any,
        build_again: Callable[[], Any],
        ranks: Any,
        reseed: Callable[[], None],
        predicts: bool,
        notices: Notices,
    ) -> None:
        self.trainer, self._ranks, self._reseed = TrainerStandIn(ranks), ranks, reseed
        self._notices, self.notices = notices, notices.texts
        self.collate: dict[str, Any] = {}
        # For each evaluation set: its batch size, or the size of each of its batches.
        self.eval_batch_sizes: dict[str, int | list[int]] = {}
        self.sampler: Any = None
        self.batch_sampler: Any = None
        self.test = self.predict = None
        self.ready_sets: set[str] = set()  # those in which each sample is a ready batch
        self._attach_trainer(source)
        prepare_data(source, ranks)
        self._read_fit()

        if is_overridden(source, "test_dataloader"):
            before = fingerprints_within({"source": source} | self._objects_in_use())
            self._setup_stage("test")
            self.test = self._read_eval_split("test")
            # The Trainer calls setup("test") only after training. If that call has changed what
            # training uses, build the source again.
            after = fingerprints_within({"source": source} | self._objects_in_use())
            if changed_in_both(before, after) and not predicts:
                self._attach_trainer(build_again())
                self._read_fit()
        if predicts and is_overridden(source, "predict_dataloader"):
            self._setup_stage("predict")
            self.predict = self._read_eval_split("predict")

    def share_datasets_with(self, module: Any) -> None:
        """Give the trained module the datasets that the source holds, under data=from_model.

        There the source is a second copy of that module, and only the source's loaders are called.
        """
        if self.trainer.datamodule is None:
            attributes = own_attributes(self._source).items()
            vars(module).update({n: v for n, v in attributes if isinstance(v, data.Dataset)})

    def _objects_in_use(self) -> dict[str, Any]:
        loader = self._train_loader
        return {
            "train_dataloader.dataset": self.train,
            "train_dataloader.sampler": loader.sampler,
            "train_dataloader.batch_sampler": loader.batch_sampler,
            "val_dataloader.dataset": self.val,
        }

    def _attach_trainer(self, source: Any) -> None:
        self._source, source.trainer = source, self.trainer
        self.trainer.datamodule = None if isinstance(source, torch.nn.Module) else source

    def _setup_stage(self, stage: str) -> None:
        # Only some ranks have run prepare_data, and all must make the same random split.
        self._reseed()
        self._source.setup(stage)

    def _read_fit(self) -> None:
        self._setup_stage("fit")
        self.trainer.train_dataloader = self._source.train_dataloader()
        self._train_loader = loader = self._read_loader("train", self.trainer.train_dataloader)
        if "train" in self.ready_sets and self._ranks.size > 1:
            self._notices.add(
                "train_dataloader gives ready batches, which cannot be cut, so one rank does all "
                "the work; to use all ranks, return a DataLoader of single samples, with a batch "
                "size"
            )
        self.num_workers_of_loader = loader.num_workers
        if loader.worker_init_fn:
            self._notices.add(
                "the loader's worker_init_fn is not called; samerun seeds each sample itself"
            )
        self.train = loader.dataset
        self._read_order(loader)
        self.val = self._read_eval_split("val")

    def _read_order(self, loader: Any) -> None:
        """Record how the training loader orders and batches its samples."""
        # The keys of `dataloader` that the loader decides, unless the user gives them.
        self.loader_settings: dict[str, Any] = {}
        if type(loader.batch_sampler) is not data.BatchSampler or not loader.batch_size:
            self.batch_sampler = EpochSampler(loader.batch_sampler, self._reseed, self._notices)
            return
        self.loader_settings = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if isinstance(loader.dataset, data.IterableDataset):
            return
        order, kind = loader.sampler, type(loader.sampler)
        if not isinstance(order, Sized):
            raise Refusal(
                f"the sampler {kind.__name__} of train_dataloader has no __len__, so an epoch "
                "might never end. Give it one."
            )
        draws_once = len(order) == len(loader.dataset) and not getattr(order, "replacement", False)
        if kind is data.DistributedSampler:
            self.loader_settings["shuffle"] = "samples" if loader.sampler.shuffle else "none"
        elif kind in (data.SequentialSampler, data.RandomSampler) and draws_once:
            self.loader_settings["shuffle"] = "samples" if kind is data.RandomSampler else "none"
        else:
            self.sampler = EpochSampler(order, self._reseed, self._notices)

    def _read_eval_split(self, split: str) -> Any:
        """Return the split's dataset, a dict of datasets if it has several loaders, or None."""
        method = f"{split}_dataloader"
        loaders: Any = (
            getattr(self._source, method)() if is_overridden(self._source, method) else None
        )
        setattr(self.trainer, f"{split}_dataloaders", loaders)
        is_combined = isinstance(loaders, package_of(self._source).utilities.CombinedLoader)
        if is_combined and loaders._mode == "sequential":  # its mode has no public name
            loaders = loaders.flattened
        if isinstance(loaders, list | tuple):
            if not loaders:
                return None
            loaders = loaders[0] if len(loaders) == 1 else dict(enumerate(loaders))
        if loaders is None:
            return None
        if not isinstance(loaders, Mapping):
            return self._read_eval_loader(split, loaders)
        return {str(n): self._read_eval_loader(f"{split}/{n}", each) for n, each in loaders.items()}

    def _read_eval_loader(self, key: str, loader: Any) -> Any:
        """Return the samples to evaluate as a dataset, and record the loader's batch size.

        Each sample counts once, however the loader would shuffle, pad or drop them. Only the batch
        sampler of a validation or test loader keeps its batches exactly as they are.
        """
        loader = self._read_loader(key, loader)
        if loader.drop_last:
            self._notices.add("every sample is scored, in spite of a loader's drop_last=True")
        standard_samplers = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if loader.batch_size:
            self.eval_batch_sizes[key] = loader.batch_size
            if type(loader.sampler) in standard_samplers or is_iterable:
                return loader.dataset
            return SampledSubset(loader.dataset, sorted({int(n) for n in loader.sampler}))
        # A batch sampler's batches may have a meaning, such as all candidates of one query.
        batches = [[int(n) for n in batch] for batch in loader.batch_sampler]
        indices = [n for batch in batches for n in batch]
        if key.startswith("predict"):
            self._notices.add(
                f"the batch_sampler of {key} only chooses the samples; samerun batches them itself"
            )
            self.eval_batch_sizes[key] = min(map(len, batches[:-1] or batches))
            return SampledSubset(loader.dataset, sorted(set(indices)))
        self.eval_batch_sizes[key] = list(map(len, batches))
        return SampledSubset(loader.dataset, indices)

    def _read_loader(self, key: str, given: Any) -> Any:
        """Return a set's loader as one that makes batches, and record its collate function."""
        method = f"{key.partition('/')[0]}_dataloader"
        loader, is_ready = as_batching_loader(given, self._source, method)
        if is_ready:
            self.ready_sets.add(key)
        self.collate[key] = None if loader.collate_fn is data.default_collate else loader.collate_fn
        return loader


def itself(module: Any) -> Any:
    """Return the module as its own data module. This is the `_target_` of data=from_model."""
    if not is_overridden(module, "train_dataloader"):
        raise Refusal("data=from_model needs a model with a train_dataloader. Choose other data.")
    return module
