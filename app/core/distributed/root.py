"""The module that DDP or FSDP wraps for a loop that calls its own modules.

Both strategies act only around the `forward` of the module that they wrap. Such a loop's forward
pass is no function that could be called there, so the root only hands on its loss.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn


class Root(nn.Module):
    """Holds a loop's modules by name, and returns what it is called with."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, loss: Any) -> Any:
        return loss

    # torch has no public way to run a module's hooks apart from its `forward`.

    def run_pre_hooks(self) -> None:
        """Do what a call of this module does before `forward`."""
        for key, hook in list(self._forward_pre_hooks.items()):
            keywords: list[Any] = [{}] if key in self._forward_pre_hooks_with_kwargs else []
            hook(self, (None,), *keywords)  # on a GPU, FSDP of torch 2.11 needs an argument

    def run_post_hooks(self, output: Any) -> Any:
        """Do what a call of this module does after `forward` has returned `output`."""
        for key, hook in list(self._forward_hooks.items()):
            keywords: list[Any] = [{}] if key in self._forward_hooks_with_kwargs else []
            replaced = hook(self, (), *keywords, output)
            output = output if replaced is None else replaced
        return output
