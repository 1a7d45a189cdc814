"""Finding, mapping and moving the tensors of batches and states, however they are nested."""

import copy
import dataclasses
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_MOST_ITEMS = 1000


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return the same structure, of the same classes, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    return _map_parts(lambda part: map_tensors(function, part), value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def which_are_on_gpu(value: Any) -> list[bool]:
    """Tell for each of `tensors_in(value)` whether it is on a GPU."""
    return [tensor.is_cuda for tensor in tensors_in(value)]


def back_to_gpu(value: Any, were_on_gpu: list[bool], device: torch.device) -> Any:
    """Move to the device those tensors that `which_are_on_gpu` found on one, and no others.

    The flags may be those of another value. If that had more or fewer tensors, nothing is moved.
    """
    if not any(were_on_gpu) or len(were_on_gpu) != len(tensors_in(value)):
        return value
    flags = iter(were_on_gpu)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, value)


def slice_rows(batch: Any, rows: slice, count: int) -> Any:
    """Take these rows of a batch of `count` samples, from its tensors, arrays and plain lists."""
    is_plain_list = isinstance(batch, list | tuple) and not tensors_in(batch)
    if is_plain_list or (isinstance(batch, Tensor | np.ndarray) and batch.ndim):
        return batch[rows] if len(batch) == count else batch
    return _map_parts(lambda part: slice_rows(part, rows, count), batch)


def attributes_of(owner: object) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each attribute, or of each keyword of a `partial`.

    For a list, tuple or dict, yield its first `_MOST_ITEMS` items under the attribute's name.
    """
    attributes = getattr(owner, "__dict__", {})
    if isinstance(owner, partial):
        attributes = owner.keywords
    for name, value in attributes.items():
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            for item in itertools.islice(items, _MOST_ITEMS):
                yield name, item
        else:
            yield name, value


def is_plain(value: object) -> bool:
    """Tell whether a checkpoint can hold the value as it is. A parameter does not count."""
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(is_plain, value))
    if isinstance(value, dict) and type(value) in (dict, OrderedDict):
        return all(isinstance(key, int | str) and is_plain(item) for key, item in value.items())
    if isinstance(value, Tensor):
        return not isinstance(value, nn.Parameter)
    return type(value) in (bool, int, float, str, type(None))


def to_device(
    batch: Any, device: torch.device, pin: bool = False, copies: dict[Tensor, Tensor] | None = None
) -> Any:
    """Move a batch's tensors to the device, through pinned memory if `pin` is set.

    An object with a `to` method, as in PyTorch Geometric, is moved by that method. `copies` maps
    tensors to copies that are on the device already, and loses each entry that is used.
    """
    if isinstance(batch, Tensor):
        if copies and batch in copies:
            return copies.pop(batch)
        if pin and batch.is_cpu:
            batch = batch.pin_memory()
        return batch.to(device, non_blocking=True)
    if not _moves_itself(batch):
        return _map_parts(lambda part: to_device(part, device, pin, copies), batch)
    takes_flag = "non_blocking" in inspect.signature(batch.to).parameters
    moved = batch.to(device, non_blocking=True) if takes_flag else batch.to(device)
    return batch if moved is None else moved


def tensors_to_move(batch: Any) -> list[Tensor]:
    """Return the tensors that `to_device` moves itself, and not through an object's `to`."""
    found: list[Tensor] = []

    def visit(part: Any) -> Any:
        if isinstance(part, Tensor):
            found.append(part)
        elif not _moves_itself(part):
            _map_parts(visit, part)
        return part

    visit(batch)
    return found


def _moves_itself(value: object) -> bool:
    return callable(getattr(type(value), "to", None))


def _map_parts(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of a container, with `function` applied to each of its direct parts.

    Of other objects only the tensor attributes are mapped. A module, or an object that has no such
    attributes, is returned as it is.
    """
    if isinstance(value, PackedSequence):
        data, sizes, *orders = value  # its batch sizes must stay on the host
        return type(value)(function(data), sizes, *map(function, orders))
    if isinstance(value, Mapping):
        items = {key: function(part) for key, part in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(items)  # type: ignore[call-arg]
        mapped = copy.copy(value)  # since its constructor may take anything
        for key, part in items.items():
            mapped[key] = part
        return mapped
    if isinstance(value, tuple | list):
        parts = [function(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        if all(name in names for name in _init_parameters(type(value))):
            return dataclasses.replace(value, **{n: function(getattr(value, n)) for n in names})
        value = copy.copy(value)  # it cannot be built again, as with an `InitVar`
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(value, field.name, function(getattr(value, field.name)))
        return value
    attributes = {} if isinstance(value, nn.Module) else getattr(value, "__dict__", {})
    if tensors := {name: part for name, part in attributes.items() if isinstance(part, Tensor)}:
        value = copy.copy(value)
        vars(value).update({name: function(part) for name, part in tensors.items()})
    return value


@cache
def _init_parameters(kind: type) -> list[str]:
    """Name the parameters that the class's constructor requires."""
    parameters = inspect.signature(kind).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return [each.name for each in named if each.default is each.empty]
