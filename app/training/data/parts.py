"""Building the `data` config, and checking the datasets and functions that it gives."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from app.config.building import build
from app.config.schema import Config
from app.core.distributed.ranks import Ranks
from app.core.loading.wrappers import EpochSetter
from app.core.notices import Notices
from app.core.optional_methods import can_take, is_passed_over, optional_method, shard_files_of
from app.core.seeding import derive, seed_host
from app.errors import Refusal, suggest
from app.training.data.torch_samplers import as_sampler_function

_SPLITS = ("train", "val", "test", "predict")
_FUNCTIONS = ("collate", "sampler", "batch_sampler")
_EVALUATION_NAME = re.compile(r"(^|_)(val|valid|validation|dev|eval|test)(set|s|\d*)($|_)")


class DataParts:
    """The datasets, collate function and samplers of the `data` config, built and checked."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        node, predicts = config.data, config.mode == "predict"
        known = (*_SPLITS, *_FUNCTIONS)
        if "_target_" not in node:
            for key in node.keys() - known:
                if isinstance(node[key], dict) and "_target_" in node[key]:
                    hint = _how_to_score(key) if _EVALUATION_NAME.search(key) else ""
                    raise Refusal(f"data.{key} would not be used. {suggest(key, known)} {hint}")
            if not predicts:
                node = node | {"predict": None}
        self.built = built = _build_and_adapt(partial(build, "data", node), config, ranks)
        parts = {
            name: built.get(name) if isinstance(built, Mapping) else getattr(built, name, None)
            for name in known
            if name != "predict" or predicts
        }
        if parts["train"] is None:
            raise Refusal(
                "the data has no `train`. Give its config a key `train` with a `_target_`, or a "
                "`_target_` whose result has that attribute."
            )
        # The first call comes before anything is read, since it may even set the length.
        self.epoch_setter = EpochSetter(parts["train"], config.seed)
        self.epoch_setter.advance_to(0)
        self.notices = list(getattr(built, "notices", []))
        # A data object may keep a torch BatchSampler under this name, for its own loaders.
        batch_sampler = parts["batch_sampler"]
        if (
            batch_sampler is not None
            and "_target_" in node
            and not can_take(batch_sampler, 0, 0, 0)
        ):
            parts["batch_sampler"] = None
            self.notices.append(
                "data.batch_sampler is not used, since it does not take (dataset, epoch, generator)"
            )
        found = Notices(config.safeguards)
        for name in ("sampler", "batch_sampler"):
            parts[name] = as_sampler_function(parts[name], name, parts["train"], config.seed, found)
        self.notices += found.texts
        _check_functions(parts, config)
        self.collate, self.sampler, self.batch_sampler = (parts[name] for name in _FUNCTIONS)
        # A key is a split such as "val", or "val/<name>" if the split has several sets.
        self.datasets = {
            key: _checked_dataset(key, dataset) for key, dataset in _datasets_by_key(parts)
        }
        for dataset in filter(shard_files_of, self.datasets.values()):
            self.notices += getattr(dataset, "notices", [])
        if is_passed_over(parts["train"], "get_batch"):
            self.notices.append(
                "get_batch is not used, since its parameters are not (indices, seeds)"
            )
        if unused := list(_unused_evaluation_sets(built, list(self.datasets.values()))):
            names = " and ".join(f"data.{name}" for name in unused)
            verb = "is" if len(unused) == 1 else "are"
            self.notices.append(f"{names} {verb} never scored. {_how_to_score(unused[0])[:-1]}")


def _build_and_adapt(build_data: Callable[[], Any], config: Config, ranks: Ranks) -> Any:
    """Build the data, and wrap it in an adapter if it is a Lightning data module."""
    built = build_data()
    has_own_splits = _is_dataset(getattr(built, "train", None)) and not config.is_lightning()
    if not (hasattr(built, "train_dataloader") and hasattr(built, "setup")) or has_own_splits:
        return built
    from app.adapters.data import DataModuleAdapter  # only a Lightning project needs the adapter

    reseed = partial(seed_host, derive(config.seed, "data"))

    def build_again() -> Any:
        reseed()
        return build_data()

    predicts, notices = config.mode == "predict", Notices(config.safeguards)
    return DataModuleAdapter(built, build_again, ranks, reseed, predicts, notices)


def _check_functions(parts: dict[str, Any], config: Config) -> None:
    """Refuse a collate function or sampler that is not callable, or conflicts with the config."""
    for name in _FUNCTIONS:
        is_by_set = name == "collate" and isinstance(parts[name], Mapping)
        if parts[name] is not None and not callable(parts[name]) and not is_by_set:
            raise Refusal(f"data.{name} is not callable. For a function, add `_partial_: true`.")
    shuffle, is_iterable = config.dataloader.shuffle, isinstance(parts["train"], IterableDataset)
    for name in ("sampler", "batch_sampler"):
        if parts[name] is None:
            continue
        if shuffle != "samples":
            raise Refusal(f"data.{name} decides the order. Leave out dataloader.shuffle={shuffle}.")
        if is_iterable:
            raise Refusal(
                f"data.train is an IterableDataset, which has no indices. Leave out data.{name}."
            )
    if is_iterable and shuffle == "shards":
        raise Refusal(
            "data.train is an IterableDataset, which decides its own order. Leave out "
            "dataloader.shuffle=shards, or read its files with a map-style dataset."
        )
    if parts["batch_sampler"] is None:
        return
    is_a_class = isinstance(getattr(parts["batch_sampler"], "func", None), type)
    if is_a_class or not can_take(parts["batch_sampler"], 0, 0, 0):
        raise Refusal(
            "data.batch_sampler must be a callable (dataset, epoch, generator) that returns lists "
            "of indices. Wrap one of torch's samplers in such a function."
        )
    for is_given, other in [
        (parts["sampler"] is not None, "data.sampler"),
        (config.dataloader.drop_last, "dataloader.drop_last=true"),
        (config.dataloader.micro_batch_size == "auto", "dataloader.micro_batch_size=auto"),
    ]:
        if is_given:
            raise Refusal(
                f"data.batch_sampler decides which and how many samples a batch has, so it cannot "
                f"run with {other}. Leave one of the two out."
            )


def _datasets_by_key(parts: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "train", parts["train"]
    for split in _SPLITS[1:]:
        part = parts.get(split)
        if part is None:
            continue
        # Only string keys name several sets. A dict from numbers to samples is a dataset itself.
        if not (isinstance(part, Mapping) and {type(key) for key in part} == {str}):
            yield split, part
            continue
        for name, dataset in part.items():
            if "/" in name or not name:
                raise Refusal(f"data.{split} has a set named '{name}'. Give it a name without /.")
            if dataset is not None:
                yield f"{split}/{name}", dataset


def _checked_dataset(key: str, dataset: Any) -> Any:
    name = key.replace("/", ".")
    if isinstance(dataset, IterableDataset):
        return dataset
    if not _is_dataset(dataset):
        raise Refusal(
            f"data.{name} is a {type(dataset).__name__}. Use a dataset with __len__ and "
            "__getitem__, or a torch IterableDataset."
        )
    if not len(dataset):
        fix = "Check where it reads from" + ("" if name == "train" else ", or leave it out")
        raise Refusal(f"data.{name} is empty. {fix}.")
    return dataset


def _is_dataset(value: Any) -> bool:
    readers = (optional_method(value, method) for method in ("get_sample", "get_batch"))
    indexed = hasattr(value, "__getitem__") or hasattr(value, "__getitems__") or any(readers)
    is_map = indexed and hasattr(value, "__len__") and not isinstance(value, str)
    return is_map or isinstance(value, IterableDataset)


def _unused_evaluation_sets(built: Any, used: list[Any]) -> Iterator[str]:
    """Yield the names of the data's datasets that look meant for evaluation but are not used."""
    wrapped: list[Any] = []  # a dataset also counts as used if a used one holds it
    for dataset in used:
        wrapped += getattr(dataset, "__dict__", {}).values()
    attributes = getattr(built, "__dict__", {})
    for name, value in (built if isinstance(built, Mapping) else attributes).items():
        # These are usually a split's indices, labels or dates.
        is_plain = isinstance(value, list | tuple | range | dict | bytes | np.ndarray | Tensor)
        is_named = name not in _SPLITS and _EVALUATION_NAME.search(str(name))
        is_used = any(value is each for each in [*used, *wrapped])
        if is_named and not is_plain and not is_used and _is_dataset(value):
            yield name


def _how_to_score(name: str) -> str:
    split = "test" if "test" in name else "val"
    return f"To score several sets, make `{split}` a mapping of names to datasets."
