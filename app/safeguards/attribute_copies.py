"""Copying what an attribute holds, so that a trial's forward pass can be undone.

The contents are put back in place, since a hook or a closure may hold the same list or tensor.
"""

import io
import itertools
import operator
import random
import socket
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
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
    return list(map(_fingerprint, contents))


def is_writable_array(value: Any) -> bool:
    """Tell whether a pass could write into this tensor or NumPy array without autograd."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not isinstance(value, np.memmap)
    return is_readable(value) and not value.requires_grad


class AttributeCopy:
    """Remembers an attribute's value, and the state of each object within it."""

    def __init__(self, value: Any, contents: list[Any], with_large_tensors: bool) -> None:
        """Copy the contents. A large tensor may be a whole dataset, so it can be left out."""
        self.value = value
        arrays = [] if with_large_tensors else filter(is_writable_array, contents)
        self._not_copied = [(each, _fingerprint(each)) for each in arrays if is_large(each)]
        copied = [each for each in contents if with_large_tensors or not is_large(each)]
        self._restorers = [restorer for restorer in map(_restorer_of, copied) if restorer]

    def restore_contents(self) -> None:
        """Put the contents back. A tensor without a copy gets zeros if it has changed since.

        The zeros show as well as its old values would whether a pass reads that tensor.
        """
        for restorer in self._restorers:
            restorer()
        for array, fingerprint in self._not_copied:
            if _fingerprint(array) != fingerprint:
                (array.data if isinstance(array, Tensor) else array)[...] = 0


def container_restorer(container: Any) -> Callable[[], None]:
    """Return a function that gives a dict, list, set or deque its present items again."""
    if isinstance(container, dict):
        return partial(_restore_dict, container, dict(container))
    return partial(_restore_items, container, list(container))


def is_opaque_iterator(value: Any) -> bool:
    """Tell whether the value is an iterator whose position no copy can hold, as a generator's."""
    has_attributes = hasattr(value, "__dict__") and not _is_opaque(value)
    return isinstance(value, Iterator) and not has_attributes


def slots_in(value: Any) -> list[tuple[Any, Any]]:
    """Return a container and a key for each item or attribute of a value that can be replaced."""
    if isinstance(value, list):
        return [(value, index) for index in range(min(len(value), _MOST_ITEMS))]
    mapping = _dict_of(value)
    return [(mapping, key) for key in itertools.islice(mapping or {}, _MOST_ITEMS)]


def _fingerprint(value: Any) -> object:
    if isinstance(value, np.ndarray) and is_writable_array(value) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return Fingerprint(value) if is_readable(value) else own_fingerprint(value)


def _dict_of(value: Any) -> dict[Any, Any] | None:
    """Return a dict itself, or the one in which an object of the user's keeps its attributes."""
    if not isinstance(value, dict):
        value = None if _is_opaque(value) else getattr(value, "__dict__", None)
    return value if isinstance(value, dict) else None


def _is_opaque(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return package in _FRAMEWORKS or isinstance(value, Dataset)


def _restorer_of(value: Any) -> Callable[[], object] | None:
    """Return a function that gives one object, but not its parts, its present state again."""
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if is_writable_array(value) else None
    if is_writable_array(value):
        return partial(_restore_tensor, value, value.clone())
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if isinstance(value, list | deque | set):
        return container_restorer(value)
    return None if (mapping := _dict_of(value)) is None else container_restorer(mapping)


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
