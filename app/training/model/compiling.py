"""`torch.compile`, set up so that the bits of a step do not depend on the steps before it."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn


class Compiler:
    """Compiles whatever function is passed to its `call(function, *arguments)`."""

    def __init__(self) -> None:
        # torch 2.11 has no guard on which parameters are frozen, so one that is unfrozen later
        # would get no gradient.
        self._needs_guard = torch.__version__ < "2.13"
        self._frozen = ""
        # Without dynamic=False, torch switches to other kernels once it has seen a second shape.
        self.call = torch.compile(self._guarded if self._needs_guard else plain_call, dynamic=False)

    def compile_calls_of(self, model: nn.Module) -> None:
        """Compile the `forward` of the model, and of each of its parts that has parameters.

        `Module.compile()` would not do: it skips torch's own classes, such as `Sequential`.
        """
        for module in model.modules():
            if type(module).forward is not nn.Module.forward and list(module.parameters()):
                module.forward = update_wrapper(partial(self.call, module.forward), module.forward)

    def note_frozen(self, parameters: Iterable[nn.Parameter]) -> None:
        """Make the next calls depend on which of these parameters are frozen now."""
        if self._needs_guard:
            self._frozen = "".join("0" if each.requires_grad else "1" for each in parameters)

    def _guarded(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        assert self._frozen != "unread"  # torch guards on a value that the code has compared
        return function(*arguments, **keywords)


def plain_call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)
