"""Telling how far apart two large tensors are, without keeping a copy of the first."""

import torch
from torch import Tensor
from torch.nn import functional

from app.runtime.fingerprints import real_values

_LENGTH = 251  # a prime, so that it does not line up with a tensor's rows


class Sketch:
    """A few sums of a tensor's numbers, taken with random signs.

    The distance between two sketches is about that between their tensors. Taking one never waits
    for a GPU, so compare them in a function given to `Runtime.defer`.
    """

    def __init__(self, tensor: Tensor) -> None:
        # A mask of -inf, or an overflow that loss scaling deals with, must not hide the rest.
        flat = real_values(tensor).flatten().float().nan_to_num(0, 0, 0)
        rows = functional.pad(flat, (0, -len(flat) % _LENGTH)).view(-1, _LENGTH)
        same_each_time = torch.Generator(rows.device).manual_seed(0)
        signs = rows.new_empty(len(rows), 1).bernoulli_(generator=same_each_time) * 2 - 1
        self._shape = tensor.shape
        self._sums = (rows * signs).sum(0).to("cpu", non_blocking=True)
        self._norm = flat.norm().to("cpu", non_blocking=True)

    def is_close_to(self, other: "Sketch", tolerance: float) -> bool:
        """Tell whether the tensors are at most this share of the first one's norm apart."""
        distance = (self._sums - other._sums).norm()
        return self._shape == other._shape and not distance > tolerance * self._norm
