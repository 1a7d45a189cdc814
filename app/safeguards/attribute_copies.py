"""Copying what an attribute holds, so that a trial's forward pass can be undone.

The contents are put back in place, since a hook or a closure may hold the same list or tensor.
"""

import io
import operator
import random
import socket
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from app.core.fingerprints import Fingerprint
from app.safeguards.inner_state import is_large, is_readable, own_fingerprint, walk

_MOST_ITEMS = 256  # a container is copied whole, but only this many of its items are looked into
# These packages keep their bookkeeping on a model, such as FSDP's state or a Trainer's.
_FRAMEWORKS = ("app", "torch", "lightning", "lightning_fabric", "pytorch_lightning")
_CONNECTIONS = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()))


def contents_of(attributes: Mapping[str, Any], leave_out: list[Any]) -> dict[str, list[Any]]:
    """Return each attribute's value with all the objects within it.

    An attribute that holds a file, a thread or a lock, as a tracker does, is left out: setting it
    back would break it.
    """
    contents: dict[str, list[Any]] = {path: [] for path in attributes}
    for path, _, part in walk(attributes, leave_out, _MOST_ITEMS, _is_opaque):
        contents[path].append(part)
    return {
        path: parts
        for path, parts in contents.items()
        if not any(isinstance(part, _CONNECTIONS) for part in parts)
    }


def fingerprint_of(contents: list[Any]) -> list[object]:
    return [Fingerprint(each) if is_readable(each) else own_fingerprint(each) for each in contents]


class AttributeCopy:
    """Remembers an attribute's value, and the state of each object within it."""

    def __init__(self, value: Any, contents: list[Any], with_large_tensors: bool) -> None:
        """Copy the contents. A large tensor may be a whole dataset, so it can be left out."""
        self.value = value
        self._not_copied = [] if with_large_tensors else list(filter(is_large, contents))
        self._their_fingerprint = fingerprint_of(self._not_copied)
        copied = [each for each in contents if with_large_tensors or not is_large(each)]
        self._restorers = [restorer for restorer in map(_restorer_of, copied) if restorer]

    def can_restore(self) -> bool:
        """Tell whether the tensors that were not copied still have their values."""
        return fingerprint_of(self._not_copied) == self._their_fingerprint

    def restore_contents(self) -> None:
        for restorer in self._restorers:
            restorer()


def _is_opaque(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return package in _FRAMEWORKS or isinstance(value, Dataset)


def _restorer_of(value: Any) -> Callable[[], object] | None:
    """Return a function that gives one object, but not its parts, its present state again."""
    if is_readable(value) and not value.requires_grad:
        return partial(_restore_tensor, value, value.clone())
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if isinstance(value, list | deque | set):
        return partial(_restore_items, value, list(value))
    if not isinstance(value, dict):
        value = None if _is_opaque(value) else getattr(value, "__dict__", None)
    return partial(_restore_dict, value, dict(value)) if isinstance(value, dict) else None


def _restore_tensor(tensor: Tensor, before: Tensor) -> None:
    # torch refuses to write to an expanded tensor, so the user's code cannot have changed one.
    with suppress(RuntimeError):
        if tensor.shape != before.shape:
            tensor.resize_(before.shape)
        tensor.data.copy_(before)


def _restore_items(container: Any, before: list[Any]) -> None:
    if not _are_same_objects(list(container), before):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _restore_dict(mapping: dict[Any, Any], before: dict[Any, Any]) -> None:
    if not _are_same_objects([*mapping, *mapping.values()], [*before, *before.values()]):
        mapping.clear()
        for key, value in before.items():
            mapping[key] = value


def _are_same_objects(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
