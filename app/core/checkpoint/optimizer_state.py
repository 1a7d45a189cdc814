"""Saving and loading an optimizer's state.

Most optimizers keep all their state in `state[parameter]` and in their groups. That is stored by
the parameters' names, so it can be sharded, and survives a change of the groups. For any other
optimizer, such as a wrapper, its own `state_dict` is stored.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.nested import is_plain, map_tensors, tensors_in
from app.core.optimizers import is_torch_optimizer, optimizers_within, parameters_of


def optimizer_parts(
    optimizer: Optimizer,
    parameters: dict[str, nn.Parameter],
    runtime: Runtime,
    groups: "GroupSettings | None" = None,
) -> dict[str, Stateful]:
    """Return the parts that checkpoint an optimizer, in the order in which they must be loaded.

    Call it before the first step, with the optimizer's parameters by name. Unlike the optimizer's
    own `state_dict`, these parts can be loaded under any strategy.
    """
    groups = groups or GroupSettings(optimizer)
    extra = ExtraOptimizerState(optimizer, groups, runtime)
    return {
        "optimizer_own": extra,
        "optimizer": StateByParameter(extra, parameters, runtime),
        "optimizer_groups": groups,
    }


class GroupSettings:
    """Saves the settings of each parameter group, such as `lr`, that training has changed."""

    def __init__(self, optimizer: Optimizer, left_out: tuple[str, ...] = ()) -> None:
        """Note the configured settings. Those in `left_out` are set and saved by a scheduler."""
        self._optimizer, self._left_out = optimizer, left_out
        self._configured = [copy.deepcopy(_settings(group)) for group in optimizer.param_groups]

    def reset(self) -> None:
        for group, configured in zip(self._optimizer.param_groups, self._configured, strict=True):
            group.update(copy.deepcopy(configured))

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the settings that have changed. The rest come from the config."""
        pairs = zip(self.current_settings(), self._configured, strict=True)
        changes = [_changed(current, configured) for current, configured in pairs]
        return [{k: v for k, v in each.items() if k not in self._left_out} for each in changes]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, changed in zip(self._optimizer.param_groups, state, strict=False):
            group.update(copy.deepcopy(changed))

    def current_settings(self) -> list[dict[str, Any]]:
        return [_settings(group) for group in self._optimizer.param_groups]


class ExtraOptimizerState:
    """Saves what an optimizer keeps beyond `state[parameter]` and its groups, often nothing."""

    def __init__(self, optimizer: Optimizer, groups: GroupSettings, runtime: Runtime) -> None:
        self.optimizer, self._groups, self._runtime = optimizer, groups, runtime
        self._optimizers = optimizers_within(optimizer)
        self._built_with = [copy.deepcopy(_plain_attributes(each)) for each in self._optimizers]
        self._overrides_state_dict = (
            getattr(type(optimizer), "state_dict", None) is not Optimizer.state_dict
        )
        # A wrapper that inherits torch's `state_dict` leaves out the optimizers that it wraps, so
        # those are stored as well.
        self._to_save = [optimizer] if self._overrides_state_dict else self._optimizers
        self.was_loaded = False

    def is_needed(self) -> bool:
        """Tell whether the optimizer's `state_dict` may hold more than `state[parameter]`."""
        is_wrapper = len(self._optimizers) > 1
        if self._overrides_state_dict or is_wrapper:
            return True
        return not all(isinstance(key, Tensor) for key in getattr(self.optimizer, "state", {}))

    def state_dict(self) -> dict[str, Any]:
        if is_torch_optimizer(self.optimizer):
            return {}
        # Many optimizers count their steps in an attribute, which their `state_dict` leaves out.
        pairs = zip(self._optimizers, self._built_with, strict=True)
        attributes = [_changed(_plain_attributes(each), built) for each, built in pairs]
        savers = self._to_save if self.is_needed() else []
        return {"state_dicts": [each.state_dict() for each in savers], "attributes": attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = map_tensors(self._placed, state)
        # Set the attributes first, so that the optimizer's own `load_state_dict` wins where both
        # set one.
        for each, attributes in zip(self._optimizers, state["attributes"], strict=True):
            vars(each).update(attributes)
        if state["state_dicts"]:
            groups = [list(each.param_groups) for each in self._optimizers]
            for each, own in zip(self._to_save, state["state_dicts"], strict=True):
                each.load_state_dict(own)
            # torch has replaced the group dicts, but a wrapper shares them with the optimizers that
            # it wraps. So put the old dicts back, with the loaded values.
            for each, shared in zip(self._optimizers, groups, strict=True):
                for old, new in zip(shared, each.param_groups, strict=True):
                    old.update(new)
                each.param_groups[:] = shared
            self._groups.reset()  # the config's settings win over the stored ones
            self.was_loaded = True

    def _placed(self, stored: Tensor) -> Tensor:
        """Copy a stored tensor into the layout of the first parameter that has its shape.

        Nothing says which parameter the tensor belongs to, so its shape has to decide.
        """
        if not stored.ndim:
            return stored.clone()
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.shape == stored.shape:
                    return self._runtime.placed_like(stored, parameter)
        return stored.to(self._runtime.device, copy=True)


class StateByParameter:
    """Saves the optimizer's `state[parameter]`, under the keys "<parameter's name>/<key>"."""

    def __init__(
        self, own: ExtraOptimizerState, parameters: dict[str, nn.Parameter], runtime: Runtime
    ) -> None:
        self._own, self._optimizer = own, own.optimizer
        self._parameters, self._runtime = parameters, runtime

    def state_dict(self) -> dict[str, Any]:
        if self._own.is_needed():
            return {}
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._own.was_loaded:
            return
        if self._own.is_needed():
            self._runtime.notices.add(
                "this checkpoint has only the optimizer's state[parameter], so the rest of its "
                "state starts over"
            )
        # torch's load_state_dict is not used, since it casts all state to its parameter's dtype.
        trained = set(parameters_of(self._optimizer))
        for path in state:
            name, _, key = path.rpartition("/")
            if name in self._parameters and (parameter := self._parameters[name]) in trained:
                place = partial(self._placed, parameter=parameter, key=key)
                self._optimizer.state[parameter][key] = map_tensors(place, state[path])

    def _placed(self, stored: Tensor, parameter: Tensor, key: str) -> Tensor:
        # torch's optimizers count steps on the host, unless their kernel does it.
        settings = self._optimizer.defaults
        if key == "step" and not (settings.get("fused") or settings.get("capturable")):
            return stored.clone()
        return self._runtime.placed_like(stored, parameter).to(parameter.device)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _changed(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Return the items that are new or have changed. One with a tensor always counts as changed."""
    return {
        key: value
        for key, value in now.items()
        if key not in before or tensors_in(value) or repr(value) != repr(before[key])
    }


def _plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    skipped = ("state", "param_groups", "defaults")
    return {k: v for k, v in vars(optimizer).items() if k not in skipped and is_plain(v)}
