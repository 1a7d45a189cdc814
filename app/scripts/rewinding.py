"""Copies of a script's state at the edges of its loops, for the code there that runs again.

A continued script runs the code before its loop once more, which may read tracked values or the
weights. It must find them as they were then, and neither as built nor as in the checkpoint.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.nested import back_to_gpu, map_tensors, which_are_on_gpu
from app.scripts.cursor import OUTSIDE, Place


class Rewinding:
    """Keeps the copies that a run would need if it continued from a checkpoint taken now."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._copies: dict[tuple[int, ...], dict[str, Any]] = {}  # by place

    def keep(self, place: Place, parts: Mapping[str, Stateful]) -> None:
        """Copy the parts, and drop the copies of epochs that have ended. It is no collective."""
        self._copies = {
            earlier: each
            for earlier, each in self._copies.items()
            if _is_needed(Place(*earlier), place)
        }
        states = {name: part.state_dict() for name, part in parts.items()}
        on_gpu = which_are_on_gpu(states)
        self._copies[tuple(place)] = {"states": self._copied(states), "on_gpu": on_gpu}

    def put_back(self, place: Place, parts: Mapping[str, Stateful]) -> None:
        if stored := self._copies.get(tuple(place)):
            states = back_to_gpu(stored["states"], stored["on_gpu"], self._runtime.device)
            for name, part in parts.items():
                if name in states:
                    part.load_state_dict(states[name])

    def state_dict(self) -> list[Any]:
        return list(self._copies.items())

    def load_state_dict(self, state: list[Any]) -> None:
        self._copies = dict(self._copied(state))  # a checkpoint's tensors are views of its file

    def _copied(self, value: Any) -> Any:
        def copied(tensor: Tensor) -> Tensor:
            device = tensor.device if self._runtime.is_sharded_by_rows(tensor) else "cpu"
            return tensor.detach().to(device, copy=True)

        return map_tensors(copied, value)


def _is_needed(earlier: Place, now: Place) -> bool:
    """Tell whether a script that continues after `now` passes the earlier place again."""
    if earlier == Place(earlier.loop):  # the end of an `epochs` loop
        return True
    if earlier.epoch == OUTSIDE:  # of the loops without `epochs`, only the last two are kept
        return earlier.loop >= now.loop - 1
    return earlier[:2] == now[:2]
