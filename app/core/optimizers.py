"""What kind of optimizer an object is, what it trains, and which others it wraps."""

from torch import nn
from torch.optim import Optimizer

from app.core.nested import attributes_of


def is_torch_optimizer(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def is_fused(optimizer: Optimizer) -> bool:
    """Tell whether the optimizer is one of torch's, and steps with a fused kernel."""
    return is_torch_optimizer(optimizer) and bool(optimizer.defaults.get("fused"))


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_within(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizer and all the optimizers that it wraps, at any depth."""
    found = [optimizer]
    for wrapper in found:  # the list grows during the loop
        for _, item in attributes_of(wrapper):
            if isinstance(item, Optimizer) and item not in found:
                found.append(item)
    return found
