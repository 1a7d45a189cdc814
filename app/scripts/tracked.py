"""The parts that a script has given to `session.track`, in the form in which they are saved."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.checkpoint.optimizer_state import GroupSettings, optimizer_parts
from app.core.checkpoint.stored import Stateful
from app.core.checkpoint.weights import ModuleState, check_storable
from app.core.distributed.base import Runtime
from app.core.optimizers import optimizers_within
from app.errors import Refusal
from app.scripts.modules import Modules

_CHANGED_IN_PLACE = (Tensor, np.ndarray, list, dict)


class Tracked:
    """Keeps a script's optimizers, schedulers and other state by name."""

    def __init__(self, modules: Modules, runtime: Runtime) -> None:
        self._modules, self._runtime = modules, runtime
        self.objects: dict[str, Any] = {}
        self.optimizers: list[Optimizer] = []  # with those that they wrap
        self._parts: dict[str, dict[str, Stateful]] = {}

    def add(self, name: str, part: Any) -> None:
        """Track a part, in place of any earlier one of this name."""
        if self.objects.get(name) is part and part is not None:
            return
        self._parts[name] = self._parts_of(name, part)
        self.objects[name] = part
        outermost = [each for each in self.objects.values() if isinstance(each, Optimizer)]
        self.optimizers = [inner for each in outermost for inner in optimizers_within(each)]

    def learning_rates(self) -> dict[str, float | None]:
        """Return the rate of each optimizer's first group, by the optimizer's name."""
        return {
            name: part.param_groups[0].get("lr")
            for name, part in self.objects.items()
            if isinstance(part, Optimizer)
        }

    def stateful_parts(self) -> dict[str, Stateful]:
        """Return the parts by their names in a checkpoint, in the order of loading."""
        parts: dict[str, Stateful] = {"tracked": self}
        for name, own in self._parts.items():
            parts |= {f"tracked.{name}.{key}": part for key, part in own.items()}
        return parts

    def values_by_name(self, with_modules: bool) -> dict[str, Stateful]:
        """Return the parts that a script's own code may read: all but the optimizers' moments."""
        return {
            f"tracked.{name}": own.get("optimizer_groups") or own["state"]
            for name, own in self._parts.items()
            if with_modules or not isinstance(self.objects[name], nn.Module)
        }

    def state_dict(self) -> dict[str, Any]:
        return {"classes": {name: type(part).__name__ for name, part in self.objects.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refuse a checkpoint whose parts the script has not tracked by now."""
        now = self.state_dict()["classes"]
        for name, kind in state["classes"].items():
            if now.get(name) != kind:
                found = f"is a {now[name]}" if name in now else "is not tracked"
                raise Refusal(
                    f"the checkpoint holds a {kind} as '{name}', which {found} where the run "
                    "continues. Earlier epochs are skipped, so create and track it before the "
                    "loop, or begin a second session.epochs loop where it is made."
                )
        for name in now.keys() - state["classes"].keys():
            self._runtime.notices.add(
                f"the checkpoint has no '{name}', so that starts as built by the script, with no "
                "stored state"
            )

    def _parts_of(self, name: str, part: Any) -> dict[str, Stateful]:
        if isinstance(part, Optimizer):
            groups = _Groups(part, self._modules)
            by_name: Any = _ParametersByName(self._modules)
            # The groups come first, since they say which parameters have state.
            return {"optimizer_groups": groups} | optimizer_parts(
                part, by_name, self._runtime, groups
            )
        if isinstance(part, nn.Module):
            return {"state": ModuleState(part, self._runtime)}
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            saved: Stateful = _OwnState(part)
        elif isinstance(part, MutableMapping):
            saved = _InPlace(part)
        elif isinstance(part, _CHANGED_IN_PLACE):
            saved = _InPlace({name: part})
        else:
            raise Refusal(
                f"session.track cannot restore '{name}', a {type(part).__name__}, which has no "
                f"state_dict. Keep plain values in a dict, as in state = {{'{name}': ...}}, and "
                "track that."
            )
        check_storable(saved.state_dict(), f"'{name}'")
        return {"state": saved}


class _ParametersByName(Mapping[str, nn.Parameter]):
    """A view of the parameters that are set up at the time, since a script may add more."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules

    def __getitem__(self, name: str) -> nn.Parameter:
        return self._modules.parameters[name]

    def __iter__(self) -> Any:
        return iter(self._modules.parameters)

    def __len__(self) -> int:
        return len(self._modules.parameters)


class _Groups(GroupSettings):
    """Saves all of an optimizer's groups with their parameters' names, as a script may add some."""

    def __init__(self, optimizer: Optimizer, modules: Modules) -> None:
        super().__init__(optimizer)
        self._modules = modules

    def state_dict(self) -> list[dict[str, Any]]:
        names = {parameter: name for name, parameter in self._modules.parameters.items()}
        pairs = zip(self.current_settings(), self._optimizer.param_groups, strict=True)
        return [
            {"settings": _without_numpy(settings), "names": [names.get(p) for p in group["params"]]}
            for settings, group in pairs
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        if [each["names"] for each in state] != [each["names"] for each in self.state_dict()]:
            parameters = self._modules.parameters
            self._optimizer.param_groups[:] = [
                {"params": [parameters[name] for name in each["names"] if name]} for each in state
            ]
        self._configured = [_with_numpy(each["settings"]) for each in state]
        self.reset()


class _OwnState:
    """Saves what an object's own `state_dict` returns, even if that is empty."""

    def __init__(self, part: Stateful) -> None:
        self._part = part

    def state_dict(self) -> list[Any]:
        return [_without_numpy(self._part.state_dict())]

    def load_state_dict(self, state: list[Any]) -> None:
        self._part.load_state_dict(_with_numpy(copy.deepcopy(state[0])))


class _InPlace:
    """Saves a dict, and restores it so that whatever shares its values sees them change too."""

    def __init__(self, values: MutableMapping[Any, Any]) -> None:
        self._values = values
        self._first = {k: v for k, v in values.items() if isinstance(v, _CHANGED_IN_PLACE)}

    def state_dict(self) -> dict[str, Any]:
        kept = [key for key, first in self._first.items() if self._values.get(key) is first]
        return {"values": _without_numpy(dict(self._values)), "changed_in_place": kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        values = _with_numpy(copy.deepcopy(state["values"]))
        # A value that the script has replaced is left alone, since something else may hold it.
        for key in self._first.keys() & set(state["changed_in_place"]):
            values[key] = _overwritten(self._first[key], values[key])
        self._values.clear()
        self._values.update(values)


def _overwritten(target: Any, stored: Any) -> Any:
    if isinstance(target, Tensor):
        if target.shape == stored.shape:
            target.detach().copy_(stored)
        else:
            target.data = stored.to(target.device)
    elif isinstance(target, dict):
        target.clear()
        target.update(stored)
    else:
        target[slice(None) if isinstance(target, list) else ...] = stored
    return target


# A checkpoint is loaded without running code, which rules out NumPy's objects. So each is stored as
# a tensor in a dict of this one key.
_NUMPY = "numpy.ndarray"


def _without_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return {_NUMPY: torch.from_numpy(np.array(value))}
    return _map_items(_without_numpy, value)


def _with_numpy(value: Any) -> Any:
    if isinstance(value, dict) and _NUMPY in value:
        return value[_NUMPY].numpy()[()]  # the index turns an array of no dimension into a number
    return _map_items(_with_numpy, value)


def _map_items(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
