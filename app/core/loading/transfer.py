"""Copying batches to a GPU while it computes, which takes pinned memory and a stream of its own."""

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from app.core.nested import tensors_to_move, to_device


def copied_beside_compute(inputs: Iterator[Any], device: torch.device, ahead: int) -> Iterator[Any]:
    """Each on the device, in order. The copies of `ahead` more have begun by then."""
    under_way: deque[_Transfer] = deque()
    for each in inputs:
        under_way.append(_Transfer(each, device))
        if len(under_way) > ahead:
            yield under_way.popleft().finish()
    while under_way:
        yield under_way.popleft().finish()


class _Transfer:
    """Only bare copies go on the other stream. The user's code, such as a `to`, runs when due."""

    def __init__(self, inputs: Any, device: torch.device) -> None:
        self._inputs, self._device = inputs, device
        self._copies: dict[Tensor, Tensor] = {}
        # record_stream takes dense tensors only.
        tensors = [t for t in tensors_to_move(inputs) if t.is_cpu and _is_dense(t)]
        if tensors:
            stream = _copying_stream(device)
            # What finds no room now is copied in its own pass, which may then run out of memory.
            with torch.cuda.stream(stream), suppress(torch.OutOfMemoryError):
                for tensor in tensors:
                    self._copies[tensor] = to_device(tensor, device, pin=True)
            self._arrival = stream.record_event()

    def finish(self) -> Any:
        """The GPU waits for the copies, and the host does not."""
        if self._copies:
            computing = torch.cuda.current_stream(self._device)
            computing.wait_event(self._arrival)
            for copy in self._copies.values():
                # Or the allocator would give its memory to a later copy while a pass still reads.
                copy.record_stream(computing)
        return to_device(self._inputs, self._device, pin=True, copies=self._copies)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, since the allocator keeps each stream's freed memory apart."""
    return torch.cuda.Stream(device)
