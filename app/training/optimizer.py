"""The optimizer with its schedule, and its state by parameter name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from app.config.schema import Config
from app.errors import Refusal, in_users_code
from app.training.building import build_callable
from app.training.task_module import TaskModule


class ScheduledOptimizer:
    def __init__(self, config: Config, module: TaskModule) -> None:
        if not config.optimizer.get("_partial_"):
            raise Refusal("the optimizer is called with the parameters. Add `_partial_: true`.")
        self.parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._schedule: Callable[[int, int], float] = build_callable(
            "scheduler", config.scheduler, "(step, total_steps) -> factor"
        )
        make = build_callable("optimizer", config.optimizer, "(parameters) -> optimizer")
        groups = self._groups(config, module)
        fused = {"fused": True} if _can_fuse(make, module) else {}
        try:
            self.optimizer: torch.optim.Optimizer = make(groups, **fused)
        except (TypeError, ValueError) as error:
            if in_users_code(error):
                raise
            given = ", ".join(f"{key}={value!r}" for key, value in make.keywords.items())
            raise Refusal(f"cannot build optimizer: {error}. Check {given}.") from None
        _put_scalars_last(self.optimizer.param_groups)
        self._configured = [_settings(group) for group in self.optimizer.param_groups]
        self._start_momentum()

    def set_rates(self, step: int, total_steps: int) -> None:
        factor = float(self._schedule(step, total_steps))
        for group, configured in zip(self.optimizer.param_groups, self._configured, strict=True):
            group["lr"] = configured["lr"] * factor

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def state_by_name(self) -> dict[str, dict[str, Any]]:
        state = self.optimizer.state
        return {name: state[p] for name, p in self.parameters.items() if p in state}

    def learned_settings(self) -> list[dict[str, Any]]:
        """What the optimizer itself has changed in its groups. The rest comes from the config."""
        return [
            {
                key: value
                for key, value in _settings(group).items()
                if key != "lr" and (torch.is_tensor(value) or value != configured.get(key))
            }
            for group, configured in zip(self.optimizer.param_groups, self._configured, strict=True)
        ]

    def load(self, state: dict[str, dict[str, Any]], learned: list[dict[str, Any]]) -> None:
        packed = self.optimizer.state_dict()
        in_order = [p for group in self.optimizer.param_groups for p in group["params"]]
        numbers = {parameter: number for number, parameter in enumerate(in_order)}
        for name, values in state.items():
            if self.parameters[name] in numbers:
                packed["state"][numbers[self.parameters[name]]] = values
        for group, settings in zip(packed["param_groups"], learned, strict=False):
            group.update(settings)
        self.optimizer.load_state_dict(packed)

    def _groups(self, config: Config, module: TaskModule) -> list[Any]:
        if config.parameter_groups is None:
            return list(self.parameters.values())
        choose = build_callable("parameter_groups", config.parameter_groups, "(model) -> groups")
        groups = list(choose(module.model))
        of_task = [p for name, p in self.parameters.items() if name.startswith("task.")]
        if groups and isinstance(groups[0], dict):
            return groups + ([{"params": of_task}] if of_task else [])
        return groups + of_task

    def _start_momentum(self) -> None:
        """Fused SGD leaves its buffers uninitialised if loss scaling skips the first step."""
        for group in self.optimizer.param_groups if type(self.optimizer) is torch.optim.SGD else []:
            if group["fused"] and group["momentum"] and not group["dampening"]:
                for parameter in group["params"]:
                    self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _can_fuse(make: Any, module: nn.Module) -> bool:
    kinds: list[type] = [torch.optim.Adam, torch.optim.AdamW]
    # The other fused kernels do not take sharded tensors, and Adagrad's is for CPUs.
    if all(type(parameter) is nn.Parameter for parameter in module.parameters()):
        on_cpu = all(parameter.is_cpu for parameter in module.parameters())
        kinds += [torch.optim.SGD, torch.optim.Adagrad] if on_cpu else [torch.optim.SGD]
    return (
        make.func in kinds
        and not make.keywords.keys() & {"fused", "foreach", "differentiable"}
        and not make.keywords.get("dampening")
        and all(parameter.is_floating_point() for parameter in module.parameters())
        and not any(getattr(part, "sparse", None) is True for part in module.modules())
    )


def _put_scalars_last(groups: list[dict[str, Any]]) -> None:
    """Scalars are never sharded, and loss scaling takes all gradients for the first one's kind."""
    for group in groups:
        group["params"].sort(key=lambda parameter: parameter.ndim == 0)
    groups.sort(key=lambda group: all(parameter.ndim == 0 for parameter in group["params"]))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
