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


class InputBypass:
    """Shards the blocks, and passes their inputs around FSDP's hook, which sees only a marker."""

    def __init__(
        self, blocks: list[nn.Module], shard: Callable[[nn.Module], None], device: torch.device
    ) -> None:
        self._marker = torch.zeros((), device=device, requires_grad=True)
        self._marked: list[Tensor] = []
        for block in blocks:
            block.register_forward_pre_hook(self._reveal, prepend=True, with_kwargs=True)
            shard(block)  # each hook is prepended, so they run as _hide, FSDP's, _reveal
            block.register_forward_pre_hook(self._hide, prepend=True, with_kwargs=True)

    def tied_to(self, loss: Tensor) -> Tensor:
        """Return the same loss, whose backward pass also reaches this forward pass's markers."""
        marked, self._marked = self._marked, []
        self._marker.grad = None
        if not marked:
            return loss
        return loss + torch.stack(marked).sum().to(loss.dtype)

    def _hide(self, _: nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
        """Replace the inputs by the marker and a closure, into which FSDP cannot look."""
        return (self._marker, lambda: (arguments, keywords)), {}

    def _reveal(self, block: nn.Module, hidden: Any, _: Any) -> Any:
        """Keep the marker as FSDP has wrapped it, and give the block its real inputs."""
        marker, inputs = hidden
        if marker.grad_fn:
            self._marked.append(marker)
        return inputs()

    def forget(self) -> None:
        """Drop the markers before a pass, since an earlier one may have had no backward pass."""
        self._marked.clear()
