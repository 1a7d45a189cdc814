"""Measuring and releasing memory, and recognising that it has run out."""

import ctypes
import gc
import multiprocessing
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt(3)


class PassOutOfMemory(MemoryError):
    """A forward or backward pass ran out of memory, and a smaller batch size might fit."""

    def __init__(self, key: str, size: int, can_be_redone: bool) -> None:
        super().__init__(key, size, can_be_redone)
        self.key = key  # the setting of `dataloader` that decides the size
        self.size = size  # the number of samples in the pass
        self.can_be_redone = can_be_redone  # whether the step can be run again from its start


@contextmanager
def catch_out_of_memory(
    key: str, size: Callable[[], int], can_be_redone: bool = True
) -> Iterator[None]:
    """Turn an out-of-memory error within the block into a `PassOutOfMemory`."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise PassOutOfMemory(key, size(), can_be_redone) from error


def worker_pids() -> list[int]:
    return [child.pid for child in multiprocessing.active_children() if child.pid]


def held_bytes(pids: list[int], alone: bool = False) -> int:
    """Return the memory that these processes hold together.

    A page that n processes share counts 1/n for each of them, or not at all if `alone` is set.
    """
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            memory: Any = psutil.Process(pid).memory_full_info()
            total += memory.uss if alone else getattr(memory, "pss", memory.uss)
    return total


def free_gpu_bytes() -> int:
    """Return how much more torch could allocate on the current GPU, its cache included."""
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * torch.cuda.get_per_process_memory_fraction())
    return min(free + torch.cuda.memory_reserved(), allowed) - torch.cuda.memory_allocated()


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, and in some of CUDA's libraries, torch raises a plain RuntimeError.
    symptoms = ["DefaultCPUAllocator", "bad_alloc", "CUDA error: out of memory", "_ALLOC_FAILED"]
    symptoms += ["unable to find an engine"]  # cuDNN, when no algorithm's workspace fits
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in symptoms)
    )


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns large activations to the kernel, and page-faults them in on every step.
    """
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 1 << 30)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 30)


def return_freed_blocks() -> None:
    """Make glibc return large freed blocks to the kernel at once.

    Under FSDP on a CPU it would otherwise keep the freed buffers, and hold twice the memory in use.
    """
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 1 << 20)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 26)
        trim_heap()


def trim_heap() -> None:
    """Return the free pages of glibc's heap to the kernel."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def release_memory() -> None:
    """Collect garbage, and empty CUDA's cache and the heap.

    Call it after loading data, and between trials and jobs, so that each starts as the first did.
    """
    gc.collect()
    # Freeing waits for the GPU, which after an error may be in a collective that never ends.
    if not (sys.exception() and torch.distributed.is_initialized()):
        torch.cuda.empty_cache()
    trim_heap()
