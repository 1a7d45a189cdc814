"""What a script's parameters hold in `.grad` between passes, until the script clears it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from app.core.distributed.base import Runtime
from app.core.optimizers import parameters_of
from app.scripts.modules import Modules

_SPOILED = "spoiled"  # no parameter has this name, which lacks the name of a module


class HeldGradients:
    """Lets gradients add up over passes and steps, as in plain torch, and saves them.

    A gradient that is not finite is replaced by zeros, so that even an update by hand does no harm.
    Its parameter counts as spoiled until it is cleared, and its optimizer's next step does nothing.
    """

    def __init__(self, modules: Modules, runtime: Runtime) -> None:
        self._modules, self._runtime = modules, runtime
        # Each spoiled parameter's gradient and its version, which show whether it was cleared.
        self._spoiled: dict[Tensor, tuple[Tensor, int]] = {}

    def set_aside(self, parameters: Iterable[nn.Parameter]) -> dict[Tensor, Tensor]:
        """Take the gradients out of `.grad` and return them, since a pass must begin with none."""
        self._spoiled = {
            parameter: (gradient, version)
            for parameter, (gradient, version) in self._spoiled.items()
            if parameter.grad is gradient and gradient._version == version
        }
        earlier: dict[Tensor, Tensor] = {}
        for parameter in parameters:
            if parameter.grad is not None:
                # A copy, since DDP's gradients are views of buckets that the pass overwrites.
                earlier[parameter], parameter.grad = parameter.grad.clone(), None
        return earlier

    def spoil(self, parameters: Iterable[nn.Parameter]) -> None:
        """Discard the gradients of a pass that has overflowed."""
        for parameter in parameters:
            if parameter.grad is not None:
                self._spoiled[parameter] = parameter.grad.zero_(), 0

    @torch.no_grad()
    def add_back(self, earlier: Mapping[Tensor, Tensor]) -> None:
        for parameter, gradient in earlier.items():
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                parameter.grad += gradient
        self._mark_spoiled(list(self._spoiled))

    def drop_if_spoiled(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the optimizer's coming step do nothing, if one of its gradients is spoiled."""
        if not self._spoiled:
            return
        own = parameters_of(optimizer)
        if any(parameter in self._spoiled for parameter in own):
            for parameter in own:
                parameter.grad = None  # optimizers pass over these
                self._spoiled.pop(parameter, None)

    def state_dict(self) -> dict[str, Any]:
        named = self._modules.parameters.items()
        gradients: dict[str, Any] = {name: p.grad for name, p in named if p.grad is not None}
        return gradients | {_SPOILED: [name for name, p in named if p in self._spoiled]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parameters = self._modules.parameters
        for name, parameter in parameters.items():
            parameter.grad = None
            if name in state:
                parameter.grad = self._runtime.placed_like(state[name], parameter).to(
                    parameter.device
                )
        self._mark_spoiled([parameters[name] for name in state[_SPOILED]])

    def _mark_spoiled(self, parameters: list[Any]) -> None:
        self._spoiled = {p: (p.grad, p.grad._version) for p in parameters if p.grad is not None}
