"""Telling whether a tensor has changed, without keeping a copy of it.

Autograd's version counters would not do: they miss writes through `.data`.
"""

import hashlib
import re
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from app.core.nested import map_tensors, tensors_in

Key = TypeVar("Key")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# torch makes an int64 copy of the integers that it sums, so we sum in chunks to bound the memory.
# Summing in their own width would overflow, and could miss that 512 numbers have been halved.
_SUMMED_AT_ONCE = 2**20


class Fingerprint:
    """A short, comparable summary of an unsharded tensor, or of a structure with such tensors.

    Taking one never waits for a GPU, but comparing or printing it does. So take it in a step, and
    compare it in a function given to `Runtime.defer`.
    """

    def __init__(self, value: Any, in_full: bool = False) -> None:
        """Summarize each tensor by its sum or, with `in_full`, by all its numbers in order."""
        self._text = repr(map_tensors(lambda _: None, value))
        summaries = list(map(_bits if in_full else _sum_of_bits, tensors_in(value)))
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
        """Wait for the copies from the GPUs, and add their checksums to the text."""
        for event in self._copy_events:
            event.synchronize()
        self._text += "".join(f" {_shape_and_crc(summary)}" for summary in self._unread)
        self._copy_events, self._unread = [], []


def order_sensitive_hash(tensor: Tensor) -> int:
    """Return a hash of the row and column sums, which also changes when numbers are reordered."""
    sums = [part.sum(dim) for part in _rows_of_bits(tensor) for dim in (0, 1)]
    return zlib.crc32(torch.cat(sums).cpu().numpy().data)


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


def _sum_of_bits(tensor: Tensor) -> Tensor:
    # A sum of integers is exact in any order.
    return torch.stack([part.sum() for part in _rows_of_bits(tensor)]).sum()


def _rows_of_bits(tensor: Tensor) -> tuple[Tensor, ...]:
    """View the tensor's bits as a matrix of integers, and split that into chunks of rows."""
    flat = _bits(tensor).reshape(-1)
    if flat.itemsize == 8 and len(flat):
        flat = flat.contiguous().view(torch.int32)
    count = tensor.shape[0] if tensor.ndim > 1 and len(flat) >= tensor.numel() > 0 else 1
    rows = flat.reshape(count, len(flat) // count)
    return torch.split(rows, max(1, _SUMMED_AT_ONCE // max(1, rows.shape[1])))


def _shape_and_crc(tensor: Tensor) -> str:
    # `tensor_bytes` copies, which matters: FSDP cannot free a storage that NumPy has seen.
    return f"{list(tensor.shape)} {zlib.crc32(tensor_bytes(_bits(tensor)))}"


def _bits(tensor: Tensor) -> Tensor:
    """View the tensor's numbers as integers of the same width."""
    plain = real_values(tensor)
    return plain.view(_INTEGERS[plain.itemsize])


def real_values(tensor: Tensor) -> Tensor:
    """Return the numbers of a sparse, complex or quantized tensor as a dense, real one."""
    plain = tensor.detach()
    if plain.is_quantized:
        plain = plain.int_repr()
    elif plain.layout != torch.strided:
        plain = plain.to_sparse().coalesce().values()
    return torch.view_as_real(plain) if plain.is_complex() else plain
