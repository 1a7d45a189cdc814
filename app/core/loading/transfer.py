"""Copying batches to a GPU while it computes, from pinned memory and on a separate CUDA stream."""

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from app.core.nested import tensors_to_move, to_device


def prefetch_to_device(inputs: Iterator[Any], device: torch.device, ahead: int) -> Iterator[Any]:
    """Yield each input on the device, in order, once the copies of `ahead` more have started."""
    under_way: deque[_Transfer] = deque()
    for each in inputs:
        under_way.append(_Transfer(each, device))
        if len(under_way) > ahead:
            yield under_way.popleft().finish()
    while under_way:
        yield under_way.popleft().finish()


class _Transfer:
    """The copy of one micro-batch to the GPU.

    Only plain tensor copies run on the copying stream. The user's code, such as a batch's own `to`
    method, runs in `finish`, when the micro-batch is due.
    """

    def __init__(self, inputs: Any, device: torch.device) -> None:
        self._inputs, self._device = inputs, device
        self._copies: dict[Tensor, Tensor] = {}
        # record_stream takes dense tensors only.
        tensors = [t for t in tensors_to_move(inputs) if t.is_cpu and _is_dense(t)]
        if tensors:
            stream = _copying_stream(device)
            # A tensor that does not fit now is copied by `finish`, so that running out of memory
            # is an error of the pass that needs the tensor.
            with torch.cuda.stream(stream), suppress(torch.OutOfMemoryError):
                for tensor in tensors:
                    self._copies[tensor] = to_device(tensor, device, pin=True)
            self._arrival = stream.record_event()

    def finish(self) -> Any:
        """Return the inputs on the device. The GPU waits for the copies, but the host does not."""
        if self._copies:
            computing = torch.cuda.current_stream(self._device)
            computing.wait_event(self._arrival)
            for copy in self._copies.values():
                # Otherwise the allocator could reuse this memory while a pass still reads it.
                copy.record_stream(computing)
        return to_device(self._inputs, self._device, pin=True, copies=self._copies)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all loaders, since the allocator caches freed memory per stream."""
    return torch.cuda.Stream(device)
