"""Fingerprints of what a user's objects hold, to tell whether a hook or a step has changed it."""

import inspect
import itertools
import logging
import math
import pickle
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from app.core.fingerprints import Fingerprint

# A dataset may be huge, so only the first items and levels of an object are read. Of a large array,
# only the shape is read.
_MOST_ITEMS, _MOST_LEVELS, _MOST_NUMBERS = 32, 7, 2**20
_BASE_MODULE_ATTRIBUTES = set(vars(nn.Module()))
# The run saves optimizers, schedulers and parameters itself, and the others hold no user's state.
_IGNORED_TYPES = (
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    nn.Parameter,
    logging.Logger,
    ModuleType,
)


def fingerprints_within(
    named: Mapping[str, Any], leave_out: Iterable[Any] = ()
) -> dict[str, object]:
    """Fingerprint the named objects and their contents, by paths such as `name.transform.size`.

    The objects in `leave_out` are skipped, with all that is reached only through them.
    """
    parts = ((name + keys, own_fingerprint(part)) for name, keys, part in walk(named, leave_out))
    return {path: fingerprint for path, fingerprint in parts if fingerprint}


def walk(
    named: Mapping[str, Any],
    leave_out: Iterable[Any],
    most_items: int = _MOST_ITEMS,
    is_opaque: Callable[[Any], bool] = lambda _: False,
) -> Iterator[tuple[str, str, Any]]:
    """Yield each named object and each object within it, after the name and the keys to it.

    An object for which `is_opaque` is true is yielded, but its parts are not.
    """
    seen = set(map(id, leave_out))

    def visit(keys: str, value: Any, level: int) -> Iterator[tuple[str, Any]]:
        is_ignored = isinstance(value, _IGNORED_TYPES) or hasattr(type(value), "belongs_to_the_run")
        if is_ignored or id(value) in seen:
            return
        yield keys, value
        if (
            level < _MOST_LEVELS
            and (parts := _parts_of(value, most_items))
            and not is_opaque(value)
        ):
            seen.add(id(value))
            for key, part in parts:
                yield from visit(f"{keys}.{key}", part, level + 1)

    for name, value in named.items():
        for keys, part in visit("", value, 0):
            yield name, keys, part


def own_attributes(owner: object) -> dict[str, Any]:
    """Return an object's attributes, without those that every `nn.Module` has."""
    attributes = getattr(owner, "__dict__", {})
    return {
        name: value for name, value in attributes.items() if name not in _BASE_MODULE_ATTRIBUTES
    }


def is_readable(value: Any) -> bool:
    """Tell whether the value is a dense tensor, and no view of weights that FSDP has freed."""
    is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return is_dense and not value.is_meta and value.untyped_storage().size() > 0


def is_large(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) > _MOST_NUMBERS


def own_fingerprint(value: Any) -> object:
    """Fingerprint the value without its parts. Return None if only its parts can change."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, Tensor):
        is_read = is_readable(value) and not is_large(value)
        return Fingerprint(value, in_full=True) if is_read else str(value.shape)
    if isinstance(value, np.ndarray):
        return f"{value.shape} {value.size <= _MOST_NUMBERS and zlib.crc32(value.tobytes())}"
    if isinstance(value, torch.Generator):
        return Fingerprint(value.get_state(), in_full=True)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return zlib.crc32(pickle.dumps(value.get_state()))
    if type(value) is random.Random:
        return repr(hash(value.getstate()))
    if isinstance(value, list | tuple | set | deque | range):
        return f"{len(value)} items" if value else None
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else None


def _parts_of(value: Any, most_items: int) -> list[tuple[Any, Any]]:
    """Return the first items of a container, or an object's attributes, with their keys."""
    if isinstance(value, dict):
        return list(itertools.islice(value.items(), most_items))
    if isinstance(value, list | tuple | deque):
        return list(itertools.islice(enumerate(value), most_items))
    return [] if inspect.isclass(value) else list(own_attributes(value).items())
