"""What a checkpoint holds of the model and the task besides their `state_dict`."""

import copy
from typing import Any

from torch import Tensor, nn

from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.fingerprints import changed
from app.core.nested import back_to_gpu, map_tensors, to_device, which_are_on_gpu
from app.safeguards.inventory import ATTRIBUTES, Entry, Inventory


class ChangedFlags:
    """Saves the `training` and `requires_grad` flags that the user's code has changed."""

    def __init__(self, root: nn.Module) -> None:
        self._owners: dict[str, tuple[object, str]] = {
            **{f"{name}:training": (module, "training") for name, module in root.named_modules()},
            **{f"{name}:trainable": (p, "requires_grad") for name, p in root.named_parameters()},
        }
        self._at_start = set(self._flags().items())

    def note_changes_at_start(self) -> None:
        """Always save the flags that have changed so far, even once they are changed back.

        A continued run makes these changes again, before it loads its checkpoint.
        """
        self._at_start &= self._flags().items()

    def state_dict(self) -> dict[str, bool]:
        return dict(self._flags().items() - self._at_start)

    def load_state_dict(self, state: dict[str, bool]) -> None:
        for key in state.keys() & self._owners.keys():
            setattr(*self._owners[key], state[key])

    def _flags(self) -> dict[str, bool]:
        return {key: getattr(*owner) for key, owner in self._owners.items()}


class ChangedAttributes:
    """Saves plain attributes, such as a dropout's `p`, if they differ from how they were built."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._as_built = inventory.fingerprints(ATTRIBUTES)
        self._changed_at_start: list[Entry] = []

    def note_changes_at_start(self) -> None:
        """Always save what has changed so far, since a continued run makes these changes again."""
        self._changed_at_start = self._changed()

    def state_dict(self, with_unchanged: bool = False) -> dict[str, Any]:
        now = self._inventory.values(ATTRIBUTES)
        entries = list(now) if with_unchanged else self._changed_at_start + self._changed()
        return {entry.path: {"value": now[entry]} for entry in entries if entry in now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now = {entry.path: value for entry, value in self._inventory.values(ATTRIBUTES).items()}
        device, values = self._inventory.runtime.device, {}
        for path, stored in state.items():
            value = copy.deepcopy(stored["value"])
            if not stored.get("on_host", True):  # from a checkpoint without the list `on_gpu`
                value = to_device(value, device)
            # A CPU run saves every tensor on the CPU, even one that moves with its module, as a
            # metric's state does. So put each tensor where the attribute's current one is.
            values[path] = back_to_gpu(value, which_are_on_gpu(now.get(path)), device)
        self._inventory.assign_attributes(values)

    def _changed(self) -> list[Entry]:
        return changed(self._as_built, self._inventory.fingerprints(ATTRIBUTES))


class TaskAtBest:
    """Keeps the task's weights and all plain attributes as they were at the best step.

    They are needed to score best.pt, but are not in that file.
    """

    def __init__(
        self, task: Stateful | None, attributes: ChangedAttributes, runtime: Runtime
    ) -> None:
        self._task, self._attributes, self._runtime = task, attributes, runtime
        self._state: dict[str, Any] = {}

    def remember(self) -> None:
        """Copy the current state as that of the best step. It is a collective."""
        self._state = self.current_state()

    def current_state(self) -> dict[str, Any]:
        def gathered(tensor: Tensor) -> Tensor:
            return self._runtime.full_tensor(tensor).detach()

        weights = dict(self._task.state_dict()) if self._task else {}
        attributes = self._attributes.state_dict(with_unchanged=True)
        # Only the weights move to the CPU. Loading copies them back to their device, but it takes
        # attributes as they are.
        state = {
            "task": map_tensors(lambda tensor: gathered(tensor).cpu(), weights),
            "attributes": map_tensors(gathered, attributes),
        }
        return copy.deepcopy({name: part for name, part in state.items() if part})

    def apply(self, state: dict[str, Any]) -> None:
        """Put the task and the attributes into a state from `current_state` or `state_dict`."""
        if self._task and "task" in state:
            self._task.load_state_dict(state["task"])
        self._attributes.load_state_dict(state.get("attributes", {}))

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state)
