"""Built-in ways to split a model into parameter groups, reached only through `_target_`."""

from typing import Any

from torch import nn


def decay_matrices_only(model: nn.Module) -> list[dict[str, Any]]:
    """Return two groups, so that biases, norms' scales and other vectors get no weight decay."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trainable if p.ndim > 1]},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
