"""A `LightningDataModule` as samerun's data: its loaders are read, and never iterated."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from app.adapters.overridden import is_overridden, refuse_hooks
from app.adapters.samplers import SampledSubset, by_epoch
from app.adapters.trainer import TrainerStandIn
from app.core.fingerprints import altered
from app.errors import Refusal
from app.safeguards.inner_state import fingerprints_within, own_attributes


def prepare_data(owner: Any, ranks: Any) -> None:
    """Once a node, before the other ranks go on."""
    if is_overridden(owner, "prepare_data"):
        if ranks.is_main or (ranks.local_rank == 0 and owner.prepare_data_per_node):
            owner.prepare_data()
        ranks.barrier()


class Loaders:
    """`source` may also be a LightningModule that has its own loaders."""

    def __init__(
        self,
        source: Any,
        build_again: Callable[[], Any],
        ranks: Any,
        reseed: Callable[[], None],
        predicts: bool,
    ) -> None:
        self.trainer, self._reseed = TrainerStandIn(ranks), reseed
        self.notices: list[str] = []
        self.collate: dict[str, Any] = {}
        # By set: the size of its batches, or each one's.
        self.eval_batch_sizes: dict[str, int | list[int]] = {}
        self.sampler: Any = None
        self.batch_sampler: Any = None
        self.test = self.predict = None
        refuse_hooks(source, is_module=isinstance(source, torch.nn.Module))
        self._adopt(source)
        prepare_data(source, ranks)
        self._read_fit()

        if is_overridden(source, "test_dataloader"):
            before = fingerprints_within({"source": source} | self._in_use())
            self._enter("test")
            self.test = self._read_scored("test")
            # The Trainer gets there only after training, which must not see that stage's settings.
            after = fingerprints_within({"source": source} | self._in_use())
            if altered(before, after) and not predicts:
                self._adopt(build_again())
                self._read_fit()
        if predicts and is_overridden(source, "predict_dataloader"):
            self._enter("predict")
            self.predict = self._read_scored("predict")

    def share_datasets_with(self, module: Any) -> None:
        """Under data=from_model, the source is a second copy of the module that is trained."""
        if self.trainer.datamodule is None:
            attributes = own_attributes(self._source).items()
            vars(module).update({n: v for n, v in attributes if isinstance(v, data.Dataset)})

    @contextmanager
    def unchanged_by(self, hook: str) -> Iterator[None]:
        before = fingerprints_within(self._in_use())
        yield
        for path in altered(before, fingerprints_within(self._in_use())):
            if not path.endswith("sampler.epoch"):  # which is set before each draw anyway
                raise Refusal(
                    f"{hook} changes {path}, which workers and a continued run would not see. "
                    "Change the batch in a step, by self.current_epoch, or choose the samples in a "
                    "sampler with set_epoch."
                )

    def _in_use(self) -> dict[str, Any]:
        loader = self.trainer.train_dataloader
        return {
            "train_dataloader.dataset": self.train,
            "train_dataloader.sampler": loader.sampler,
            "train_dataloader.batch_sampler": loader.batch_sampler,
            "val_dataloader.dataset": self.val,
        }

    def _adopt(self, source: Any) -> None:
        self._source, source.trainer = source, self.trainer
        self.trainer.datamodule = None if isinstance(source, torch.nn.Module) else source

    def _enter(self, stage: str) -> None:
        self._reseed()  # which only some ranks have drawn from, so that all make the same split
        self._source.setup(stage)

    def _read_fit(self) -> None:
        self._enter("fit")
        self.trainer.train_dataloader = self._source.train_dataloader()
        self.train = self._read_training(self.trainer.train_dataloader)
        self.val = self._read_scored("val")

    def _read_training(self, loader: Any) -> Any:
        self._read_common("train", loader)
        order = loader.sampler
        is_plain = type(loader.batch_sampler) is data.BatchSampler and loader.batch_size
        # The keys of `dataloader` that the loader decides, unless the user gives them.
        self.loader_settings: dict[str, Any] = {}
        if not is_plain:
            self.batch_sampler = by_epoch(loader.batch_sampler, self._reseed)
            return loader.dataset
        self.loader_settings = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if isinstance(loader.dataset, data.IterableDataset):
            return loader.dataset
        is_whole = len(order) == len(loader.dataset) and not getattr(order, "replacement", False)
        if type(order) is data.DistributedSampler:
            self.loader_settings["shuffle"] = "samples" if order.shuffle else "none"
        elif type(order) in (data.SequentialSampler, data.RandomSampler) and is_whole:
            is_random = type(order) is data.RandomSampler
            self.loader_settings["shuffle"] = "samples" if is_random else "none"
        else:
            self.sampler = by_epoch(order, self._reseed)
        return loader.dataset

    def _read_scored(self, split: str) -> Any:
        method = f"{split}_dataloader"
        loaders = getattr(self._source, method)() if is_overridden(self._source, method) else None
        if isinstance(loaders, list | tuple):
            loaders = loaders[0] if len(loaders) == 1 else dict(enumerate(loaders)) or None
        if not isinstance(loaders, Mapping):
            return None if loaders is None else self._read_set(split, loaders)
        return {str(n): self._read_set(f"{split}/{n}", each) for n, each in loaders.items()}

    def _read_set(self, key: str, loader: Any) -> Any:
        """Each sample once, however the loader would shuffle, pad or drop them."""
        self._read_common(key, loader)
        if loader.drop_last:
            self.notices.append(f"every sample of {key} is scored, in spite of drop_last=True")
        whole = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if loader.batch_size and (type(loader.sampler) in whole or is_iterable):
            self.eval_batch_sizes[key] = loader.batch_size
            return loader.dataset
        if loader.batch_size:
            self.eval_batch_sizes[key] = loader.batch_size
            return SampledSubset(loader.dataset, sorted({int(n) for n in loader.sampler}))
        # Its batches may mean something, such as the candidates of one query.
        batches = [[int(n) for n in batch] for batch in loader.batch_sampler]
        indices = [n for batch in batches for n in batch]
        if key.startswith("predict"):
            self.notices.append(f"the batch_sampler of {key} chooses the samples, not the batches")
            self.eval_batch_sizes[key] = min(map(len, batches[:-1] or batches))
            return SampledSubset(loader.dataset, sorted(set(indices)))
        self.eval_batch_sizes[key] = list(map(len, batches))
        return SampledSubset(loader.dataset, indices)

    def _read_common(self, key: str, loader: Any) -> None:
        method = f"{type(self._source).__name__}.{key.partition('/')[0]}_dataloader"
        if not isinstance(loader, DataLoader):
            raise Refusal(
                f"{method} returns a {type(loader).__name__}. Return one DataLoader; to train on "
                "several datasets, join them with ConcatDataset or StackDataset."
            )
        if loader.batch_sampler is None:
            raise Refusal(
                f"{method} has batch_size=None, so its batches cannot be cut by position. Give it "
                "a dataset of single samples, and a batch size."
            )
        self.collate[key] = None if loader.collate_fn is data.default_collate else loader.collate_fn
        self.notices += _unused_settings(loader) if key == "train" else []


def _unused_settings(loader: DataLoader[Any]) -> Iterator[str]:
    if loader.num_workers:
        yield f"dataloader.num_workers sets the workers, not the loader's own {loader.num_workers}"
    if loader.worker_init_fn:
        yield "the loader's worker_init_fn is not called; samerun seeds each sample itself"


def itself(module: Any) -> Any:
    """For data=from_model."""
    if not is_overridden(module, "train_dataloader"):
        raise Refusal("data=from_model needs a model with a train_dataloader. Choose other data.")
    return module
