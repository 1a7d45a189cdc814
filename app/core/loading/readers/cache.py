"""dataloader.cache: samples that are read once, and kept for a node's ranks and their workers."""

import fcntl
import io
import mmap
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from app.core.distributed.ranks import Ranks
from app.core.loading.batches import Samples
from app.core.loading.readers.comparing import are_same
from app.core.loading.readers.samples import SampleReader
from app.core.system.machine import file_in_memory, free_bytes
from app.errors import Refusal

_SHARE_OF_FREE_MEMORY = 0.25
_FEWEST_BYTES_A_SAMPLE = 128  # so that the table takes an eighth of the memory at most
_SAMPLES_A_CHECK = 32
_REASONS = [
    "",
    "it is full; raise dataloader.cache_gigabytes",
    "they draw random numbers",
    "pickling changes or refuses them, or their tensors have gradients or are on a GPU",
]
_FULL, _DRAWS, _UNPICKLABLE = 1, 2, 3


class Arena:
    """One file in memory: the bytes in use, a word for each split, a table, and the samples."""

    def __init__(self, sizes: dict[str, int], gigabytes: float | None, ranks: Ranks) -> None:
        """Every rank must ask."""
        limit = int(gigabytes * 1e9 if gigabytes else _SHARE_OF_FREE_MEMORY * free_bytes())
        self._own = file_in_memory()
        self._own.truncate(max(limit, mmap.PAGESIZE))  # a page takes memory once it is written
        self._file = _first_of_the_node(self._own, ranks)
        self._memory = memoryview(mmap.mmap(self._file.fileno(), 0))
        self.count = min(sum(sizes.values()), len(self._memory) // _FEWEST_BYTES_A_SAMPLE)
        words = np.frombuffer(self._memory, np.int64, 1 + len(sizes) + 2 * self.count)
        self._used, self.reasons, table = np.split(words, [1, 1 + len(sizes)])
        self._spans, self._start = table.reshape(-1, 2), words.nbytes

    def get(self, keys: list[int]) -> list[memoryview]:
        """Empty for those that it lacks."""
        with self._locked():
            spans = [self._spans[key].tolist() if key < self.count else (0, 0) for key in keys]
        return [self._memory[start:stop] for start, stop in spans]

    def put(self, key: int, content: bytes) -> bool:
        with self._locked():
            if key < self.count and self._spans[key, 1]:  # another process was quicker
                return True
            start = self._start + int(self._used[0])
            if key >= self.count or (stop := start + len(content)) > len(self._memory):
                return False
            self._memory[start:stop] = content
            self._used += len(content)
            self._spans[key] = start, stop
            return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


class SampleCache:
    """One split's part of the arena."""

    def __init__(self, reader: SampleReader, arena: Arena, number: int, first_key: int) -> None:
        self._reader, self._arena, self._first_key = reader, arena, first_key
        self._reason = arena.reasons[number : number + 1]  # why no more samples are kept
        self._unchecked, self._checks = _SAMPLES_A_CHECK, 0

    def reason_to_keep_no_more(self) -> str:
        return _REASONS[int(self._reason[0])]

    def read(self, chosen: Samples) -> list[Any]:
        keys = (chosen.indices + self._first_key).tolist()
        contents = self._arena.get(keys)
        samples = [pickle.loads(content) if content else None for content in contents]
        kept = [number for number, content in enumerate(contents) if content]
        self._check_some(chosen.chosen(kept), [samples[number] for number in kept])
        if missing := [number for number, content in enumerate(contents) if not content]:
            for number, sample in zip(missing, self._fetch(chosen.chosen(missing)), strict=True):
                samples[number] = sample
        return samples

    def _fetch(self, chosen: Samples) -> list[Any]:
        if self._reason[0]:
            return self._reader.read(chosen)
        if (samples := self._reader.read_unseeded(chosen)) is None:
            self._reason[0] = _DRAWS
            return self._reader.read(chosen)
        try:
            contents = [_pickled(sample) for sample in samples]
            is_faithful = are_same(samples[0], pickle.loads(contents[0]))
        except Exception:
            is_faithful = False
        if not is_faithful:
            self._reason[0] = _UNPICKLABLE
            return samples
        self._check_some(chosen, samples)
        for index, content in zip(chosen.indices.tolist(), contents, strict=True):
            if not self._arena.put(self._first_key + index, content):
                self._reason[0] = _FULL
        return samples

    def _check_some(self, chosen: Samples, kept: list[Any]) -> None:
        """At places that move on, since validation has the same batches each time."""
        self._unchecked += len(kept)
        while kept and self._unchecked >= _SAMPLES_A_CHECK:
            self._unchecked, self._checks = self._unchecked - _SAMPLES_A_CHECK, self._checks + 1
            place = self._checks % len(kept)
            if not are_same(self._reader.one_by_one(chosen.chosen([place]))[0], kept[place]):
                self._reader.index_in_hand = int(chosen.indices[place])
                raise Refusal(
                    "it is not what it was when dataloader.cache kept it, so the dataset changes "
                    "or has a generator of its own. Leave out dataloader.cache=true."
                )


def _first_of_the_node(own: BinaryIO, ranks: Ranks) -> BinaryIO:
    """Or this rank's own, without Linux's /proc."""
    path = ranks.all_gather(f"/proc/{os.getpid()}/fd/{own.fileno()}")[ranks.rank - ranks.local_rank]
    first = Path(path).open("r+b") if os.access(path, os.W_OK) else own  # noqa: SIM115
    ranks.barrier()
    return first


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way is slow, and keeps all the storage of which a sample is a view."""
        if isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu):
            raise TypeError
        if type(value) is np.ndarray and not (value.flags.c_contiguous or value.flags.f_contiguous):
            # NumPy's own way would lose the order of its strides.
            axes = np.argsort([-abs(stride) for stride in value.strides], kind="stable")
            return np.transpose, (value.transpose(axes).copy(), axes.argsort().tolist())
        if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
            return NotImplemented
        dense = torch.empty_like(value).copy_(value)
        content = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return _tensor, (bytearray(content.data), value.dtype, tuple(value.shape), dense.stride())


def _tensor(
    content: bytearray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    # A copy, as kernels may round otherwise on memory that torch has not aligned.
    return torch.frombuffer(content, dtype=dtype).clone().as_strided(shape, strides)


def _pickled(sample: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(sample)
    return file.getvalue()
