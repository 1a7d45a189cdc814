"""Keeping FSDP from changing the order in which autograd adds up a gradient.

FSDP passes a block's inputs through a node of its own, to learn when the block's backward pass is
over. What the block adds to an input's gradient is then summed apart from the rest, which gives
other bits where several blocks share an input, as a decoder's do. So FSDP is shown a marker in
place of the inputs. Autograd runs later nodes first, so it reaches the marker just after the block.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class PlainInputs:
    def __init__(
        self, blocks: list[nn.Module], shard: Callable[[nn.Module], None], device: torch.device
    ) -> None:
        self._marker = torch.zeros((), device=device, requires_grad=True)
        self._marked: list[Tensor] = []
        for block in blocks:
            block.register_forward_pre_hook(self._reveal, prepend=True, with_kwargs=True)
            shard(block)  # whose own hook comes between these two
            block.register_forward_pre_hook(self._hide, prepend=True, with_kwargs=True)

    def tied_to(self, loss: Tensor) -> Tensor:
        """The same loss, whose backward pass also reaches the markers of its forward pass."""
        marked, self._marked, self._marker.grad = self._marked, [], None
        return loss + torch.stack(marked).sum().to(loss.dtype) if marked else loss

    def _hide(self, _: nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
        return (self._marker, lambda: (arguments, keywords)), {}

    def _reveal(self, block: nn.Module, hidden: Any, _: Any) -> Any:
        marker, inputs = hidden
        if marker.grad_fn:
            self._marked.append(marker)
        return inputs()

    def forget(self) -> None:
        """Before a pass. An earlier one may have had no backward pass."""
        self._marked.clear()
