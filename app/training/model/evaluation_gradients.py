"""Letting a task turn gradients on in an evaluation, as a saliency map or a force field needs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def isolated_gradients(module: nn.Module, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Run the block without gradients, and keep training from seeing any that the task turns on.

    A mode that the task sets lasts until the block ends, as under Lightning's Trainer. But it holds
    only within `module`, since DDP and FSDP would otherwise prepare for a training's backward pass.
    """
    is_enabled = False

    def enter(*_: Any) -> None:
        torch.set_grad_enabled(is_enabled)

    def leave(*_: Any) -> None:
        nonlocal is_enabled
        is_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(False)

    held = {parameter: parameter.grad for parameter in parameters}
    for parameter in held:
        parameter.grad = None
    with (
        torch.no_grad(),
        module.register_forward_pre_hook(enter),
        module.register_forward_hook(leave, prepend=True, always_call=True),
    ):
        try:
            yield
        finally:
            for parameter, gradient in held.items():
                parameter.grad = gradient
