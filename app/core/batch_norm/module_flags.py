"""Gives each of the passes that run side by side its own flags of the model."""

from typing import Any

from torch import nn

from app.core.batch_norm.layers import BatchNorm
from app.core.batch_norm.side_by_side import PassState


def flags_of_each_pass(model: nn.Module) -> PassState:
    """Keep what a pass sets around a call, such as `eval()` or `requires_grad_(False)`, to itself.

    Every pass begins with the flags that the model has now.
    """
    modules = list(model.modules())
    norms = [module for module in modules if isinstance(module, BatchNorm)]
    flags: list[tuple[object, str]] = [(module, "training") for module in modules]
    flags += [(parameter, "requires_grad") for parameter in model.parameters()]
    flags += [(norm, name) for norm in norms for name in ("momentum", "track_running_stats")]
    current: list[Any] = []

    def leave() -> list[Any]:
        current[:] = [getattr(owner, name) for owner, name in flags]
        return list(current)

    def enter(values: list[Any]) -> None:
        if values != current:  # most passes set no flag
            for (owner, name), value in zip(flags, values, strict=True):
                setattr(owner, name, value)
            current[:] = values

    at_start = leave()
    return PassState(leave, enter, begin=lambda: enter(at_start))
