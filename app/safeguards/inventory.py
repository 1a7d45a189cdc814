"""One list of all the state that the user's model and task hold.

The safeguards take fingerprints and snapshots through it, and policy.py says what follows when a
piece of state changes.
"""

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from app.core.checkpoint.weights import self_sizing_buffers
from app.core.distributed.base import Runtime
from app.core.fingerprints import Fingerprint
from app.core.gradients.buffers import BufferSnapshot, BufferSync, has_extra_state
from app.core.nested import attributes_of, is_plain, map_tensors, tensors_in
from app.safeguards.attribute_copies import (
    AttributeCopy,
    contents_of,
    fingerprint_of,
    is_opaque_iterator,
    is_writable_array,
    slots_in,
)
from app.safeguards.inner_state import fingerprints_within, own_attributes

# In a module, any other object is taken for its config, or for a library's own bookkeeping.
_LIKELY_STATE = (deque, set, np.ndarray, np.random.Generator, torch.Generator, random.Random)
_NORMS_WITHOUT_STATISTICS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class Kind(Flag):
    """The kinds of state that a model or a task can have."""

    # A checkpoint holds these.
    PARAMETER = auto()
    NORM_STATISTIC = auto()  # a buffer of a norm layer
    BUFFER = auto()  # any other persistent buffer, or a module's extra state
    TASK_ATTRIBUTE = auto()  # a tensor or a plain value that hooks may change
    MODEL_ATTRIBUTE = auto()  # the same, on one of the model's modules
    CARRIED_ATTRIBUTE = auto()  # any other such value that a trial has shown to matter
    # No checkpoint holds these.
    UNSAVED_PARAMETER = auto()  # one in a plain attribute, which no module of the run registers
    UNSAVED_ATTRIBUTE = auto()  # an object such as a deque or a generator
    UNSAVED_OPTIMIZER = auto()  # an optimizer that the user's code has made for itself
    # Loose state is all outside the `state_dict`: any attribute, or a buffer with persistent=False.
    LOOSE = auto()


BUFFERS = Kind.BUFFER | Kind.NORM_STATISTIC
ATTRIBUTES = Kind.TASK_ATTRIBUTE | Kind.MODEL_ATTRIBUTE | Kind.CARRIED_ATTRIBUTE


class Entry(NamedTuple):
    """One piece of state of the model or the task."""

    path: str  # such as "model.layers.0.weight" or "task.queue"
    kind: Kind


Fingerprints = dict[Entry, object]


class Snapshot(NamedTuple):
    """Copies of some of the state, from which `Inventory.restore` puts it back."""

    parameters: dict[str, Tensor]  # this rank's part of each
    buffers: BufferSnapshot | None
    attributes: dict[Entry, Any]
    loose: dict[str, AttributeCopy] | None


class Inventory:
    """Lists, fingerprints, copies and restores the state of the model and the task, by `Kind`."""

    def __init__(
        self,
        module: nn.Module,
        task: object,
        buffers: BufferSync,
        runtime: Runtime,
        has_hooks: bool,
        task_saves_itself: bool,
    ) -> None:
        """List the state of a module that is set up on its runtime, and of its task.

        If the task `has_hooks`, checkpoints hold all plain attributes. Hooks run alike on every
        rank, so what they leave there can be saved by one rank for all.
        """
        self.module, self.runtime, self.has_hooks = module, runtime, has_hooks
        self._task, self._buffers = task, buffers
        # Keep the parameters here, since under FSDP the module at times holds gathered copies.
        self.parameters = dict(module.named_parameters())
        # The parameters that a forward pass is known to change. The audit adds what it sees.
        self.changed_by_forward = set(max_norm_embeddings(module))
        # The paths of loose state that carried.py has found to change the loss or to count passes.
        self.carried: set[str] = set()
        self.counters: set[str] = set()
        self.used_iterators: set[str] = set()  # the paths of those that a trial has asked for items
        self._owners: dict[str, Any] = {"task": task} | dict(list(module.named_modules())[1:])
        self._task_saves_itself = task_saves_itself

    def saves_itself(self, path: str) -> bool:
        """Tell whether this is an attribute of a task that has its own `state_dict`."""
        return self._task_saves_itself and path.startswith("task.")

    def values(self, kinds: Kind) -> dict[Entry, Any]:
        """Return all state of these kinds as it is now."""
        found: list[tuple[str, Kind, Any]] = []
        if Kind.PARAMETER in kinds:
            found += [(path, Kind.PARAMETER, p) for path, p in self.parameters.items()]
        if kinds & BUFFERS:
            found += self._list_saved_buffers()
        if Kind.LOOSE in kinds:
            found += [(path, Kind.LOOSE, value) for path, value in self._loose().items()]
        if kinds & (ATTRIBUTES | Kind.UNSAVED_ATTRIBUTE):
            found += self._list_attributes()
        if kinds & (Kind.UNSAVED_PARAMETER | Kind.UNSAVED_OPTIMIZER):
            found += self._list_unregistered()
        return {Entry(path, kind): value for path, kind, value in found if kind in kinds}

    def fingerprints(self, kinds: Kind, paths: Iterable[str] | None = None) -> Fingerprints:
        """Return a fingerprint of this rank's part of each entry, or only of those at `paths`."""
        wanted = None if paths is None else set(paths)
        found: Fingerprints = {
            entry: self._fingerprint(entry, value)
            for entry, value in self.values(kinds & ~Kind.LOOSE).items()
            if wanted is None or entry.path in wanted
        }
        if Kind.LOOSE in kinds:
            for path, contents in self._contents(self._loose(wanted)).items():
                found[Entry(path, Kind.LOOSE)] = fingerprint_of(contents)
        return found

    def shapes(self) -> dict[Entry, torch.Size]:
        """Return the shape of each parameter and buffer that a checkpoint would hold now."""
        saved = self.module.state_dict().keys() - self_sizing_buffers(self.module)
        tensors = {Entry(n, Kind.PARAMETER): p for n, p in self.module.named_parameters()}
        buffers = {Entry(n, Kind.BUFFER): b for n, b in self.module.named_buffers()}
        return {e: tensor.shape for e, tensor in (tensors | buffers).items() if e.path in saved}

    def snapshot(self, kinds: Kind, parameters: Iterable[str], on_host: bool = False) -> Snapshot:
        """Copy the saved state of these kinds. Of the parameters, only the named are copied."""
        device = "cpu" if on_host else self.runtime.device
        names = parameters if Kind.PARAMETER in kinds else []
        return Snapshot(
            {name: self._local(name).to(device, copy=True) for name in names},
            self._buffers.snapshot() if kinds & BUFFERS else None,
            copy.deepcopy(self.values(kinds & ATTRIBUTES)) if kinds & ATTRIBUTES else {},
            self.copy_loose() if Kind.LOOSE in kinds else None,
        )

    def copy_loose(self, with_large_tensors: bool = True) -> dict[str, AttributeCopy]:
        """Copy all loose state, by path."""
        values = self._loose()
        contents = self._contents(values)
        return {
            path: AttributeCopy(value, contents.get(path, []), with_large_tensors)
            for path, value in values.items()
        }

    def loose_arrays(self) -> list[Any]:
        """Return the tensors and NumPy arrays that `copy_loose` copies."""
        contents = self._contents(self._loose()).values()
        return [part for parts in contents for part in parts if is_writable_array(part)]

    def iterator_slots(self) -> list[tuple[str, Any, Any]]:
        """List each iterator that no copy can hold, by its attribute, container and key."""
        slots = []
        for path, parts in self._contents(self._loose()).items():
            prefix, _, name = path.rpartition(".")
            if parts and is_opaque_iterator(parts[0]):
                slots.append((path, _attributes(self._owners[prefix]), name))
            elif any(map(is_opaque_iterator, parts)):
                slots += [(path, *slot) for part in parts for slot in slots_in(part)]
        return [(path, held, key) for path, held, key in slots if is_opaque_iterator(held[key])]

    @contextmanager
    def hiding_iterators(self) -> Iterator[None]:
        """Replace those iterators by ones that raise an error, since no read could be undone."""

        def note_use(path: str) -> None:
            self.used_iterators.add(path)
            raise RuntimeError(f"a trial cannot take an item from {path}")

        hidden = [(path, held, key, held[key]) for path, held, key in self.iterator_slots()]
        for path, container, key, _ in hidden:
            container[key] = map(note_use, itertools.repeat(path))
        try:
            yield
        finally:
            for _, container, key, iterator in hidden:
                container[key] = iterator

    def restore_loose(self, copies: dict[str, AttributeCopy], paths: Iterable[str]) -> None:
        """Put the loose state at `paths` back. What had no value when it was copied is removed."""
        now = self._loose()
        for path in paths:
            if path in copies:
                copies[path].restore_contents()
                if path not in now or now[path] is not copies[path].value:
                    self._assign(path, copies[path].value)
            elif path in now:
                self._remove(path)

    def restore(self, snapshot: Snapshot) -> None:
        if snapshot.loose is not None:
            self.restore_loose(snapshot.loose, snapshot.loose | self._loose())
        self.assign_attributes({entry.path: v for entry, v in snapshot.attributes.items()})
        for name, value in snapshot.parameters.items():
            self._local(name).copy_(value)
        self._buffers.restore(snapshot.buffers)

    def assign_attributes(self, values: dict[str, Any]) -> None:
        """Set attributes by their paths. One that has its value already stays the same object."""
        if not values:
            return
        now = {e.path: each for e, each in self.fingerprints(ATTRIBUTES, values).items()}
        for path, value in values.items():
            if Fingerprint(value, in_full=True) != now.get(path):
                self._assign(path, value)

    def _assign(self, path: str, value: Any) -> None:
        prefix, _, name = path.rpartition(".")
        owner = self._owners.get(prefix)
        if _is_buffer(owner, name):
            setattr(owner, name, value)
        elif owner is not None:
            _attributes(owner)[name] = value

    def _remove(self, path: str) -> None:
        prefix, _, name = path.rpartition(".")
        if _is_buffer(self._owners[prefix], name):
            setattr(self._owners[prefix], name, None)
        else:
            del _attributes(self._owners[prefix])[name]

    def _loose(self, paths: set[str] | None = None) -> dict[str, Any]:
        """Return the attributes and the buffers that are not persistent, or those at `paths`."""
        found: dict[str, Any] = {}
        for prefix, owner in self._owners.items():
            held = dict(owner.keywords) if isinstance(owner, partial) else own_attributes(owner)
            if isinstance(owner, nn.Module):
                # nn.Module has no public list of its non-persistent buffers.
                unsaved = sorted(owner._non_persistent_buffers_set)
                held |= {name: getattr(owner, name, None) for name in unsaved}
            found |= {f"{prefix}.{name}": value for name, value in held.items()}
        return found if paths is None else {path: found[path] for path in found if path in paths}

    def _contents(self, loose: dict[str, Any]) -> dict[str, list[Any]]:
        return contents_of(loose, list(self._owners.values()))

    def _local(self, name: str) -> Tensor:
        return self.runtime.to_local(self.parameters[name].detach())

    def _fingerprint(self, entry: Entry, value: Any) -> object:
        if entry.kind is Kind.PARAMETER:
            return Fingerprint(self.runtime.to_local(value))
        if entry.kind is Kind.UNSAVED_ATTRIBUTE:
            return fingerprints_within({entry.path: value}, [self._task, *self.module.modules()])
        return Fingerprint(value, in_full=entry.kind in ATTRIBUTES)

    def _list_saved_buffers(self) -> Iterator[tuple[str, Kind, Any]]:
        owners = self._buffers.owners
        for path, value in self._buffers.values().items():
            is_statistic = path in owners and is_norm(owners[path][0])
            yield path, Kind.NORM_STATISTIC if is_statistic else Kind.BUFFER, value

    def _list_attributes(self) -> Iterator[tuple[str, Kind, Any]]:
        found_by_trial = self.carried | self.counters
        if not (self.has_hooks or found_by_trial):
            return
        for path, value in self._loose(None if self.has_hooks else found_by_trial).items():
            prefix, _, name = path.rpartition(".")
            is_of_task = path.startswith("task.")
            value = value.item() if isinstance(value, np.generic) else value
            is_left_out = self.saves_itself(path) or _is_buffer(self._owners[prefix], name)
            hooks_may_set_it = self.has_hooks and not is_left_out
            # What a trial finds must not change a kind that a step or an evaluation acts on, or
            # the weights would depend on when the trials ran.
            if not is_plain(value):
                if hooks_may_set_it and (is_of_task or isinstance(value, _LIKELY_STATE)):
                    yield path, Kind.UNSAVED_ATTRIBUTE, value
            elif hooks_may_set_it and not _is_left_over_from_pass(value):
                yield path, Kind.TASK_ATTRIBUTE if is_of_task else Kind.MODEL_ATTRIBUTE, value
            elif path in found_by_trial:
                yield path, Kind.CARRIED_ATTRIBUTE, map_tensors(Tensor.detach, value)

    def _list_unregistered(self) -> Iterator[tuple[str, Kind, Any]]:
        """List the parameters and optimizers in plain attributes, unknown to the run."""
        modules, parameters = set(self.module.modules()), set(self.module.parameters())
        for prefix, owner in {"task": self._task, **dict(self.module.named_modules())}.items():
            if has_extra_state(owner):  # its extra state may save them
                continue
            # A module registers its parameters. Any in its attributes are FSDP's gathered copies.
            is_plain_task = not isinstance(owner, nn.Module)
            for name, value in attributes_of(owner):
                path = f"{prefix}.{name}"
                if isinstance(value, torch.optim.Optimizer) and value.state:
                    yield path, Kind.UNSAVED_OPTIMIZER, value
                elif isinstance(value, nn.Module) and value not in modules:
                    for inner_path, parameter in value.named_parameters(path):
                        if parameter not in parameters:
                            yield inner_path, Kind.UNSAVED_PARAMETER, parameter
                elif is_plain_task and isinstance(value, nn.Parameter) and value not in parameters:
                    yield path, Kind.UNSAVED_PARAMETER, value


def _attributes(owner: object) -> dict[str, Any]:
    """Return the dict in which the owner keeps its attributes, or a `partial` its keywords."""
    return owner.keywords if isinstance(owner, partial) else vars(owner)


def _is_buffer(owner: object, name: str) -> bool:
    return isinstance(owner, nn.Module) and name in owner._non_persistent_buffers_set


def is_norm(layer: nn.Module) -> bool:
    return hasattr(layer, "running_mean") or isinstance(layer, _NORMS_WITHOUT_STATISTICS)


def max_norm_embeddings(module: nn.Module) -> list[str]:
    """Name the weights of embeddings with `max_norm`, which shrink the rows that they look up."""
    embeddings = [m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    tables = {embedding.weight for embedding in embeddings if embedding.max_norm}
    return [name for name, parameter in module.named_parameters() if parameter in tables]


def _is_left_over_from_pass(value: Any) -> bool:
    """Tell whether a value holds an activation, or a view of weights that FSDP has freed."""
    for tensor in tensors_in(value):
        has_numbers = tensor.layout == torch.strided and tensor.numel() > 0
        if tensor.requires_grad or (has_numbers and not tensor.untyped_storage().size()):
            return True
    return False
