"""The task's state at the best step, which is needed to score best.pt but is not in that file."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from app.core.nested import map_tensors
from app.training.model.wrapped import WrappedModel


class TaskAtBest:
    """Keeps a copy of the task's weights and of all plain attributes, from the best step."""

    def __init__(self, model: WrappedModel) -> None:
        self._model, self._task = model, model.stateful_parts().get("task")
        self._state: dict[str, Any] = {}

    def remember(self) -> None:
        """Copy the current state as that of the best step. It is a collective."""
        self._state = self._copy_current_state()

    def apply(self) -> None:
        self._load(self._state)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use the best step's state within the block, and put the current state back afterwards."""
        last = self._copy_current_state()
        self.apply()
        try:
            yield
        finally:
            self._model.runtime.reshard()
            self._load(last)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state)

    def _copy_current_state(self) -> dict[str, Any]:
        def gathered(tensor: Tensor) -> Tensor:
            return self._model.runtime.full_tensor(tensor).detach()

        weights = dict(self._task.state_dict()) if self._task else {}
        attributes = self._model.attributes.state_dict(with_unchanged=True)
        # Only the weights move to the CPU. Loading copies them back to their device, but it takes
        # attributes as they are.
        state = {
            "task": map_tensors(lambda tensor: gathered(tensor).cpu(), weights),
            "attributes": map_tensors(gathered, attributes),
        }
        return copy.deepcopy({name: part for name, part in state.items() if part})

    def _load(self, state: dict[str, Any]) -> None:
        if self._task and "task" in state:
            self._task.load_state_dict(state["task"])
        self._model.attributes.load_state_dict(state.get("attributes", {}))
