"""Telling whether a tensor has changed, without keeping a copy of it.

Autograd's version counters would not do: they miss writes through `.data`.
"""

import functools
import hashlib
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from app.core.nested import map_tensors, tensors_in

Key = TypeVar("Key")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A checksum reads a tensor in rows of this length. It takes only so many rows at once, since their
# products with the weights are an int64 copy.
_ROW_LENGTH, _ROWS_AT_ONCE = 2**12, 2**7


class Fingerprint:
    """A short, comparable summary of an unsharded tensor, or of a structure with such tensors.

    Taking one never waits for a GPU, but comparing or printing it does. So take it in a step, and
    compare it in a function given to `Runtime.defer`.
    """

    def __init__(self, value: Any, in_full: bool = False) -> None:
        """Summarize each tensor by a checksum or, with `in_full`, by a hash of all its bytes.

        Both notice numbers that have only changed places. The checksum is computed on the tensor's
        own device, and suits large tensors. Use `in_full` or `digest` to decide what is stored.
        """
        self._text = repr(map_tensors(lambda _: None, value))
        parts = [part for tensor in tensors_in(value) for part in _bits_and_indices(tensor)]
        summaries = parts if in_full else list(map(_checksum, parts))
        self._unread = [summary.to("cpu", non_blocking=True) for summary in summaries]
        gpus = {summary.device for summary in summaries if summary.is_cuda}
        self._copy_events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
        if not gpus:
            self._read()  # now, since the summaries may be views of tensors that will change

    def __repr__(self) -> str:
        self._read()
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and repr(self) == repr(other)

    def _read(self) -> None:
        """Wait for the copies from the GPUs, and add their hashes to the text."""
        for event in self._copy_events:
            event.synchronize()
        self._text += "".join(f" {_shape_and_hash(summary)}" for summary in self._unread)
        self._copy_events, self._unread = [], []


def digest(value: Any) -> str:
    """Return a SHA-256 hash of every bit of a batch, or of any other nested structure."""
    hashes = [hashlib.sha256(tensor_bytes(tensor)).hexdigest() for tensor in tensors_in(value)]
    text = repr([map_tensors(lambda _: None, value), *hashes])
    # An object that shows only its address says nothing about its content.
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", text).encode()).hexdigest()


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of a dense, contiguous copy of the tensor on the CPU."""
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense())
    return flat.view(-1).view(torch.uint8).numpy().data


def changed(before: Mapping[Key, object], after: Mapping[Key, object]) -> list[Key]:
    """Return the keys whose values differ, including those that only one of the two has."""
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def changed_in_both(before: Mapping[Key, object], after: Mapping[Key, object]) -> list[Key]:
    """Return the keys that both have, with different values. A cache that only grows has none."""
    return [key for key, old in before.items() if after.get(key, old) != old]


def is_audited(count: int) -> bool:
    """Tell whether to take fingerprints at the step or pass of this number, counted from 1."""
    return count <= 3 or count % 200 == 0


def _checksum(bits: Tensor) -> Tensor:
    """Return a sum of the integers, each times a pseudo-random weight for its position.

    It is exact modulo 2**64, so every device gives the same sum, in whatever order it adds.
    """
    numbers = bits.reshape(-1)
    if numbers.itemsize == 8 and len(numbers):
        # In full width, the sign bits of two numbers would cancel each other.
        numbers = numbers.contiguous().view(torch.int32)
    level = 0
    while len(numbers) > _ROW_LENGTH:  # reduce each row to one number
        weights, whole = _weights(level, numbers.device), len(numbers) // _ROW_LENGTH * _ROW_LENGTH
        chunks = [
            *numbers[:whole].view(-1, _ROW_LENGTH).split(_ROWS_AT_ONCE),
            numbers[None, whole:],
        ]
        numbers = torch.cat([(rows * weights[: rows.shape[1]]).sum(1) for rows in chunks])
        level += 1
    return (numbers * _weights(level, numbers.device)[: len(numbers)]).sum()


@functools.cache
def _weights(level: int, device: torch.device) -> Tensor:
    """Return a row of odd, pseudo-random integers, which are the same on every device."""
    weights = torch.arange(1, _ROW_LENGTH + 1, device=device) + level * _ROW_LENGTH
    for _ in range(3):
        weights = (weights ^ (weights >> 29)) * 0x2545F4914F6CDD1D
    return weights | 1


def _shape_and_hash(bits: Tensor) -> str:
    # `tensor_bytes` copies, which matters: FSDP cannot free a storage that NumPy has seen.
    return f"{list(bits.shape)} {hashlib.sha256(tensor_bytes(bits)).hexdigest()}"


def _bits_and_indices(tensor: Tensor) -> list[Tensor]:
    """View the tensor's numbers as integers of the same width, with a sparse tensor's indices."""
    values = real_values(tensor)
    bits = values.view(_INTEGERS[values.itemsize])
    if tensor.layout == torch.strided:
        return [bits]
    return [bits, tensor.detach().to_sparse().coalesce().indices()]


def real_values(tensor: Tensor) -> Tensor:
    """Return the numbers of a sparse, complex or quantized tensor as a dense, real one."""
    plain = tensor.detach()
    if plain.is_quantized:
        plain = plain.int_repr()
    elif plain.layout != torch.strided:
        plain = plain.to_sparse().coalesce().values()
    return torch.view_as_real(plain) if plain.is_complex() else plain
