"""Buffers, such as batch norm's statistics, made independent of who runs which pass."""

import torch
from torch import Tensor, nn


class Buffers:
    """Those in the `state_dict`. The others are taken for constants and caches."""

    def __init__(self, module: nn.Module) -> None:
        stored = module.state_dict().keys()
        paths = [name.rpartition(".") for name, _ in module.named_buffers() if name in stored]
        # Looked up anew each time, since a forward pass may assign a new tensor.
        self._slots = [(module.get_submodule(owner), name) for owner, _, name in paths]

    def __bool__(self) -> bool:
        return bool(self._slots)

    def tensors(self) -> list[Tensor]:
        return [getattr(owner, name) for owner, name in self._slots]

    def copy(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self.tensors()]

    @torch.no_grad()
    def restore(self, copies: list[Tensor]) -> None:
        for tensor, copy in zip(self.tensors(), copies, strict=True):
            tensor.copy_(copy)
