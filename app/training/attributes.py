"""Plain attributes of the task and the modules, such as a counter or a dropout's `p`.

A task's hooks and `batch_loss` run alike on every rank, so what they leave there is state that one
rank can save for all.
"""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from app.runtime.fingerprints import Fingerprint, changed, checksum
from app.runtime.inner_state import fingerprints_within, own_attributes
from app.runtime.nested import back_to_gpu, is_plain, tensors_in, to_device, which_are_on_gpu
from app.runtime.plain import Runtime
from app.training.task_module import TaskModule

# In a module, any other object is taken for its config, or for a library's own bookkeeping.
_LIKELY_STATE = (deque, set, np.ndarray, np.random.Generator, torch.Generator, random.Random)


class ChangedAttributes:
    def __init__(self, module: TaskModule, runtime: Runtime) -> None:
        self._runtime, self._module = runtime, module
        owners = {"task": module.task} | dict(list(module.named_modules())[1:])
        if module.saves_task_state():
            del owners["task"]
        self._owners: dict[str, Any] = owners if module.has_step_methods else {}
        self._at_start = self._fingerprints(self._saveable())
        self._changed_at_start: list[str] = []

    def note_changes_at_start(self) -> None:
        """A continued run makes them again, so they are saved even once they have been undone."""
        self._changed_at_start = changed(self._at_start, self._fingerprints(self._saveable()))

    def state_dict(self, with_unchanged: bool = False) -> dict[str, Any]:
        now = self._saveable()
        names = self._changed_at_start + changed(self._at_start, self._fingerprints(now))
        names += list(now) if with_unchanged else []
        return {name: {"value": now[name]} for name in names if name in now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now, device = self._saveable(), self._runtime.device
        for name, stored in state.items():
            if name in now and checksum(now[name]) == checksum(stored["value"]):
                continue  # others may refer to it
            value = copy.deepcopy(stored["value"])
            if not stored.get("on_host", True):  # in a checkpoint without the list `on_gpu`
                value = to_device(value, device)
            # A run on a CPU has saved it there, even if it moves with its module, as a metric does.
            self._set(name, back_to_gpu(value, which_are_on_gpu(now.get(name)), device))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Around validation, which must not move a queue that `batch_loss` keeps."""
        held = copy.deepcopy(self._saveable_of_the_task())
        try:
            yield
        finally:
            now = self._fingerprints(self._saveable_of_the_task())
            for name, value in held.items():
                if checksum(value) != now.get(name):
                    self._set(name, value)

    def unsaveable(self) -> dict[str, object]:
        """Fingerprints of those that may be state, and that no checkpoint can hold."""
        found = {
            name: value
            for name, value in self._attributes()
            if isinstance(value, _LIKELY_STATE)
            or (name.startswith("task.") and not is_plain(value))
        }
        leave_out = [self._module.task, *self._module.modules()]
        return {n: fingerprints_within({n: v}, leave_out) for n, v in found.items()}

    def of_the_task(self) -> dict[str, Fingerprint]:
        """Return fingerprints of the task's attributes that are saved."""
        return {n: Fingerprint(v, in_full=True) for n, v in self._saveable_of_the_task().items()}

    def _saveable_of_the_task(self) -> dict[str, Any]:
        return {n: v for n, v in self._saveable().items() if n.startswith("task.")}

    def _saveable(self) -> dict[str, Any]:
        return {n: v for n, v in self._attributes() if is_plain(v) and not _is_of_a_pass(v)}

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for prefix, owner in self._owners.items():
            for name, value in own_attributes(owner).items():
                yield f"{prefix}.{name}", value.item() if isinstance(value, np.generic) else value

    def _set(self, name: str, value: Any) -> None:
        prefix, _, attribute = name.rpartition(".")
        if prefix in self._owners:
            vars(self._owners[prefix])[attribute] = value

    def _fingerprints(self, values: dict[str, Any]) -> dict[str, str]:
        return {name: checksum(value) for name, value in values.items()}


def _is_of_a_pass(value: Any) -> bool:
    """Such as an activation, or a view of weights that FSDP has freed since."""
    return any(
        tensor.requires_grad
        or (
            tensor.layout == torch.strided
            and tensor.numel()
            and not tensor.untyped_storage().size()
        )
        for tensor in tensors_in(value)
    )
