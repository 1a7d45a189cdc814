"""Checkpointing plain attributes, such as a task's counter or a dropout's `p`."""

import copy
from typing import Any

from app.core.fingerprints import changed
from app.core.nested import back_to_gpu, to_device, which_are_on_gpu
from app.safeguards.inventory import ATTRIBUTES, Entry, Inventory


class ChangedAttributes:
    """Saves the attributes that differ from how they were built. The others follow the config."""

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
