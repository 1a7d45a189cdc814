"""Fingerprints of what a user's objects hold, to tell whether a hook or a step has changed it."""

import inspect
import itertools
import logging
import pickle
import random
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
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
    found, seen = {}, set(map(id, leave_out))

    def visit(path: str, value: Any, level: int) -> None:
        is_ignored = isinstance(value, _IGNORED_TYPES) or hasattr(type(value), "belongs_to_the_run")
        if is_ignored or id(value) in seen:
            return
        if own := _own_fingerprint(value):
            found[path] = own
        if level < _MOST_LEVELS and (parts := _parts_of(value)):
            seen.add(id(value))
            for key, part in parts:
                visit(f"{path}.{key}", part, level + 1)

    for name, value in named.items():
        visit(name, value, 0)
    return found


def own_attributes(owner: object) -> dict[str, Any]:
    """Return an object's attributes, without those that every `nn.Module` has."""
    attributes = getattr(owner, "__dict__", {})
    return {
        name: value for name, value in attributes.items() if name not in _BASE_MODULE_ATTRIBUTES
    }


def _own_fingerprint(value: Any) -> object:
    """Fingerprint the value without its parts. Return None if only its parts can change."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, Tensor):
        # FSDP leaves views of weights that it has freed.
        has_storage = value.layout == torch.strided and value.untyped_storage().size()
        is_read = type(value) is Tensor and has_storage and value.numel() <= _MOST_NUMBERS
        return Fingerprint(value, in_full=True) if is_read else str(value.shape)
    if isinstance(value, np.ndarray):
        return f"{value.shape} {value.size <= _MOST_NUMBERS and zlib.crc32(value.tobytes())}"
    if isinstance(value, torch.Generator):
        return Fingerprint(value.get_state(), in_full=True)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return zlib.crc32(pickle.dumps(value.get_state()))
    if isinstance(value, random.Random):
        return repr(hash(value.getstate()))
    if isinstance(value, list | tuple | set | deque | range):
        return f"{len(value)} items" if value else None
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else None


def _parts_of(value: Any) -> list[tuple[Any, Any]]:
    """Return the first items of a container, or an object's attributes, with their keys."""
    if isinstance(value, dict):
        return list(itertools.islice(value.items(), _MOST_ITEMS))
    if isinstance(value, list | tuple | deque):
        return list(itertools.islice(enumerate(value), _MOST_ITEMS))
    return [] if inspect.isclass(value) else list(own_attributes(value).items())
