"""Telling how far apart two large tensors are, without keeping a copy of the first."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from app.core.fingerprints import Fingerprint, real_values

_LENGTH = 251  # a prime, so that it does not line up with a tensor's rows
# Attention masks hold -10,000 or less, and would drown the other numbers.
_HIGHEST_MASK_VALUE = -9000


class Sketch:
    """A few sums of a tensor's numbers, taken with random signs.

    The distance between two sketches is about that between their tensors. Taking one never waits
    for a GPU, so compare them in a function given to `Runtime.defer`.
    """

    def __init__(self, tensor: Tensor, inputs: Iterable[Tensor] = ()) -> None:
        """Sketch a tensor that was computed from `inputs`."""
        flat = _flat_values(tensor)
        rows = functional.pad(flat, (0, -len(flat) % _LENGTH)).view(-1, _LENGTH)
        same_each_time = torch.Generator(rows.device).manual_seed(0)
        signs = rows.new_empty(len(rows), 1).bernoulli_(generator=same_each_time) * 2 - 1
        self._shape, self._fingerprint = tensor.shape, Fingerprint(tensor)
        self._sums = (rows * signs).sum(0).to("cpu", non_blocking=True)
        self._epsilon = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        # A residual block's output is mostly its input, next to which any error in the branch looks
        # small. So also measure the output minus each input.
        alike = [_flat_values(each) for each in inputs if each.device == tensor.device]
        branches = [flat - each for each in alike if each.shape == flat.shape]
        norms = torch.stack([each.norm() for each in [flat, *branches]])
        self._norms = norms.to("cpu", non_blocking=True)

    def is_close_to(self, other: "Sketch", tolerance: float) -> bool:
        """Tell whether the two tensors differ by at most `tolerance`, relative to this one's size.

        That size is the tensor's norm or, if less, its distance from one of its inputs. With a
        tolerance of 0, the tensors must have the same bits.
        """
        if self._shape != other._shape:
            return False
        distance = (self._sums - other._sums).norm()
        if not tolerance:
            return self._fingerprint == other._fingerprint and not distance > 0
        return not distance > tolerance * self._norms.min() + self._epsilon * self._norms[0]


def _flat_values(tensor: Tensor) -> Tensor:
    """Flatten a tensor to fp32, with 0 for masks and for overflows, which loss scaling handles."""
    flat = real_values(tensor).flatten().float().nan_to_num(0, 0, 0)
    return flat.masked_fill(flat < _HIGHEST_MASK_VALUE, 0)
