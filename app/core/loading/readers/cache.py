"""The cache behind `dataloader.cache`, which a node's ranks and their workers share in memory."""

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

_SHARE_OF_FREE_MEMORY = 0.25
_MIN_BYTES_PER_SAMPLE = 128  # so that the table takes an eighth of the memory at most
_SAMPLES_PER_CHECK = 32
# Why a split's samples are no longer added to the cache. The arena stores an index into this list.
_REASONS = [
    "",
    "the cache is full; raise dataloader.cache_gigabytes",
    "they draw random numbers",
    "pickling changes them or fails, or their tensors require gradients or are on a GPU",
    "one of them has changed, so earlier batches may have been stale; leave out the cache",
]
_FULL, _IS_RANDOM, _UNPICKLABLE, _HAS_CHANGED = 1, 2, 3, 4


class Arena:
    """A store of byte strings by integer key, in an in-memory file that a node's processes share.

    The file holds, in this order: the number of bytes in use, an index into `_REASONS` for each
    split, a table with the start and stop of each key's bytes, and the pickled samples.
    """

    def __init__(self, sizes: dict[str, int], gigabytes: float | None, ranks: Ranks) -> None:
        """Make room for splits with these numbers of samples. It is a collective."""
        limit = int(gigabytes * 1e9 if gigabytes else _SHARE_OF_FREE_MEMORY * free_bytes())
        self._own = file_in_memory()
        self._own.truncate(max(limit, mmap.PAGESIZE))  # a page takes memory once it is written
        self._file = _open_file_of_first_local_rank(self._own, ranks)
        self._memory = memoryview(mmap.mmap(self._file.fileno(), 0))
        self.count = min(sum(sizes.values()), len(self._memory) // _MIN_BYTES_PER_SAMPLE)
        words = np.frombuffer(self._memory, np.int64, 1 + len(sizes) + 2 * self.count)
        self._used, self.reasons, table = np.split(words, [1, 1 + len(sizes)])
        self._spans, self._start = table.reshape(-1, 2), words.nbytes

    def get(self, keys: list[int]) -> list[memoryview]:
        """Return the bytes of each key, which are empty if the key is not stored."""
        with self._locked():
            spans = [self._spans[key].tolist() if key < self.count else (0, 0) for key in keys]
        return [self._memory[start:stop] for start, stop in spans]

    def put(self, key: int, content: bytes) -> bool:
        """Store the bytes of a key. Return False if there is no room for them."""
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
    """Reads one split's samples through the arena, and stores those that are not in it yet."""

    def __init__(self, reader: SampleReader, arena: Arena, number: int, first_key: int) -> None:
        self._reader, self._arena, self._first_key = reader, arena, first_key
        self._reason = arena.reasons[number : number + 1]  # why no more samples are kept
        self._unchecked, self._checks = _SAMPLES_PER_CHECK, 0

    def why_caching_stopped(self) -> str:
        return _REASONS[int(self._reason[0])]

    def read(self, chosen: Samples) -> list[Any]:
        if self._reason[0] == _HAS_CHANGED:
            return self._reader.read(chosen)
        keys = (chosen.indices + self._first_key).tolist()
        contents = self._arena.get(keys)
        samples = [pickle.loads(content) if content else None for content in contents]
        kept = [number for number, content in enumerate(contents) if content]
        self._spot_check(chosen.select(kept), [samples[number] for number in kept])
        if missing := [number for number, content in enumerate(contents) if not content]:
            for number, sample in zip(
                missing, self._read_and_store(chosen.select(missing)), strict=True
            ):
                samples[number] = sample
        return samples

    def _read_and_store(self, chosen: Samples) -> list[Any]:
        """Read samples from the dataset, and store them unless there is a reason not to."""
        if self._reason[0]:
            return self._reader.read(chosen)
        if (samples := self._reader.read_unseeded(chosen)) is None:
            self._reason[0] = _IS_RANDOM
            return self._reader.read(chosen)
        try:
            contents = [_pickled(sample) for sample in samples]
            survives_pickling = are_same(samples[0], pickle.loads(contents[0]))
        except Exception:
            survives_pickling = False
        if not survives_pickling:
            self._reason[0] = _UNPICKLABLE
            return samples
        self._spot_check(chosen, samples)
        for index, content in zip(chosen.indices.tolist(), contents, strict=True):
            if not self._arena.put(self._first_key + index, content):
                self._reason[0] = _FULL
        return samples

    def _spot_check(self, chosen: Samples, kept: list[Any]) -> None:
        """Read some samples again from the dataset, and refuse the cache if one has changed.

        The position that is checked moves each time, since validation always has the same batches.
        """
        if self._reader.notices.safeguards_are_on:
            self._unchecked += len(kept)
        while kept and self._unchecked >= _SAMPLES_PER_CHECK:
            self._unchecked, self._checks = self._unchecked - _SAMPLES_PER_CHECK, self._checks + 1
            position = self._checks % len(kept)
            read_again = self._reader.one_by_one(chosen.select([position]))[0]
            if not are_same(read_again, kept[position]):
                self._reader.current_index = int(chosen.indices[position])
                self._reader.notices.stop(
                    "the sample differs from its copy in the cache, so the dataset changes over "
                    "time or has its own random generator. Leave out dataloader.cache=true."
                )
                self._reader.current_index, self._reason[0] = None, _HAS_CHANGED


def _open_file_of_first_local_rank(own: BinaryIO, ranks: Ranks) -> BinaryIO:
    """Open the file of the node's first rank through /proc. If that is impossible, use `own`."""
    path = ranks.all_gather(f"/proc/{os.getpid()}/fd/{own.fileno()}")[ranks.rank - ranks.local_rank]
    first = Path(path).open("r+b") if os.access(path, os.W_OK) else own  # noqa: SIM115
    ranks.barrier()
    return first


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle tensors and strided arrays as compact copies that keep their memory layout.

        torch's own pickling is slow, and keeps the whole storage of which a sample is a view.
        """
        if isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu):
            raise TypeError
        if type(value) is np.ndarray and not (value.flags.c_contiguous or value.flags.f_contiguous):
            # NumPy's own pickling would lose the order of the strides.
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
    # Clone it, since kernels may round differently on memory that torch has not aligned.
    return torch.frombuffer(content, dtype=dtype).clone().as_strided(shape, strides)


def _pickled(sample: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(sample)
    return file.getvalue()
