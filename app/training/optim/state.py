"""What a checkpoint holds of an optimizer.

Most keep all their state in `state[parameter]` and in their groups. That is stored by the
parameters' names, so it can be sharded, and survives a change of the groups. For any other, such as
a wrapper, its own `state_dict` is stored.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from app.core.distributed.base import Runtime
from app.core.nested import is_plain, map_tensors, tensors_in
from app.core.optimizers import is_torch_optimizer, optimizers_within


class GroupSettings:
    """The settings of each parameter group, such as `lr` and `betas`."""

    def __init__(self, optimizer: Optimizer, left_out: tuple[str, ...] = ()) -> None:
        """`left_out` are those that one of torch's schedulers sets, and saves."""
        self._optimizer, self._left_out = optimizer, left_out
        self._configured = [copy.deepcopy(_settings(group)) for group in optimizer.param_groups]
        self._base_lrs = [settings.get("lr") for settings in self._configured]
        self.has_group_without_lr = any(lr is None for lr in self._base_lrs)
        self._factor = 1.0

    def scale_lr(self, factor: float) -> None:
        self._factor = factor
        for group, base in zip(self._optimizer.param_groups, self._base_lrs, strict=True):
            if base is not None:
                group["lr"] = base * factor

    def follow_own_lr(self) -> None:
        """After a step. An optimizer may adapt its `lr`, which the schedule must not undo."""
        if not is_torch_optimizer(self._optimizer) and self._factor:
            for number, group in enumerate(self._optimizer.param_groups):
                base = self._base_lrs[number]
                if base is not None and group["lr"] != base * self._factor:
                    self._base_lrs[number] = group["lr"] / self._factor

    def reset(self) -> None:
        for group, configured in zip(self._optimizer.param_groups, self._configured, strict=True):
            group.update(copy.deepcopy(configured))

    def state_dict(self) -> list[dict[str, Any]]:
        """What the optimizer itself has changed. The rest comes from the config."""
        groups = zip(self._optimizer.param_groups, self._configured, self._base_lrs, strict=True)
        changes = [
            _changed(_settings(group) | ({} if base is None else {"lr": base}), configured)
            for group, configured, base in groups
        ]
        return [{k: v for k, v in each.items() if k not in self._left_out} for each in changes]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        groups = zip(self._optimizer.param_groups, state, strict=False)
        for number, (group, changed) in enumerate(groups):
            group.update(copy.deepcopy(changed))
            if "lr" in changed and self._base_lrs[number] is not None:
                self._base_lrs[number] = group["lr"]


class OwnState:
    """All that an optimizer keeps beyond `state[parameter]` and its groups. Often nothing."""

    def __init__(self, optimizer: Optimizer, groups: GroupSettings, runtime: Runtime) -> None:
        self.optimizer, self._groups, self._runtime = optimizer, groups, runtime
        self._family = optimizers_within(optimizer)
        self._built_with = [copy.deepcopy(_plain_attributes(each)) for each in self._family]
        self._overrides = getattr(type(optimizer), "state_dict", None) is not Optimizer.state_dict
        self.was_loaded = False

    def is_needed(self) -> bool:
        """Whether `state[parameter]` falls short of the optimizer's `state_dict`."""
        is_wrapper = len(self._family) > 1
        keys = getattr(self.optimizer, "state", {})
        return self._overrides or is_wrapper or not all(isinstance(key, Tensor) for key in keys)

    def state_dict(self) -> dict[str, Any]:
        if is_torch_optimizer(self.optimizer):
            return {}
        # Many count their steps in an attribute, which their own `state_dict` leaves out.
        pairs = zip(self._family, self._built_with, strict=True)
        attributes = [_changed(_plain_attributes(each), built) for each, built in pairs]
        savers = self._savers() if self.is_needed() else []
        return {"state_dicts": [each.state_dict() for each in savers], "attributes": attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = map_tensors(self._placed, state)
        # First, since its own `load_state_dict` knows better, where both have an attribute.
        for each, attributes in zip(self._family, state["attributes"], strict=True):
            vars(each).update(attributes)
        if state["state_dicts"]:
            groups = [list(each.param_groups) for each in self._family]
            for each, own in zip(self._savers(), state["state_dicts"], strict=True):
                each.load_state_dict(own)
            # torch has replaced the groups, which a wrapper shares with those that it wraps.
            for each, shared in zip(self._family, groups, strict=True):
                for old, new in zip(shared, each.param_groups, strict=True):
                    old.update(new)
                each.param_groups[:] = shared
            self._groups.reset()  # the config's settings win over the stored ones
            self.was_loaded = True

    def _savers(self) -> list[Optimizer]:
        """A wrapper with torch's own `state_dict` leaves out those that it wraps."""
        if self._overrides:
            return [self.optimizer]
        return self._family

    def _placed(self, stored: Tensor) -> Tensor:
        """Laid out as a parameter of its shape is, since nothing says whose state it is."""
        for group in self.optimizer.param_groups if stored.ndim else []:
            for parameter in group["params"]:
                if parameter.shape == stored.shape:
                    return self._runtime.placed_like(stored, parameter)
        return stored.to(self._runtime.device, copy=True) if stored.ndim else stored.clone()


class StateByParameter:
    """`state[parameter]`, under "<parameter's name>/<key>"."""

    def __init__(
        self, own: OwnState, parameters: dict[str, nn.Parameter], runtime: Runtime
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
                "this checkpoint has only the optimizer's state[parameter]; the rest starts afresh"
            )
        # Not through torch's load_state_dict, which would cast all state to its parameter's type.
        for parameter, key, value in self._entries(state):
            place = partial(self._placed, parameter=parameter, key=key)
            self._optimizer.state[parameter][key] = map_tensors(place, value)

    def _entries(self, state: Mapping[str, Any]) -> Iterator[tuple[nn.Parameter, str, Any]]:
        trained = {p for group in self._optimizer.param_groups for p in group["params"]}
        for path in state:
            name, _, key = path.rpartition("/")
            if name in self._parameters and self._parameters[name] in trained:
                yield self._parameters[name], key, state[path]

    def _placed(self, stored: Tensor, parameter: Tensor, key: str) -> Tensor:
        # torch's optimizers count steps on the host, unless their kernel does it.
        settings = self._optimizer.defaults
        if key == "step" and not (settings.get("fused") or settings.get("capturable")):
            return stored.clone()
        return self._runtime.placed_like(stored, parameter).to(parameter.device)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _changed(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in now.items()
        if key not in before or tensors_in(value) or repr(value) != repr(before[key])
    }


def _plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    skipped = ("state", "param_groups", "defaults")
    return {k: v for k, v in vars(optimizer).items() if k not in skipped and is_plain(v)}
