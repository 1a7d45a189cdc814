"""How much memory a run holds, and what happens where it ends."""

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
    def __init__(self, key: str, size: int, can_be_redone: bool) -> None:
        super().__init__(key, size, can_be_redone)
        self.key = key  # of `dataloader`
        self.size = size  # of the pass, in samples
        self.can_be_redone = can_be_redone  # whether its step has left no trace


@contextmanager
def pass_may_run_out(
    key: str, size: Callable[[], int], can_be_redone: bool = True
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise PassOutOfMemory(key, size(), can_be_redone) from error


def worker_pids() -> list[int]:
    return [child.pid for child in multiprocessing.active_children() if child.pid]


def held_bytes(pids: list[int], alone: bool = False) -> int:
    """A page that n processes share counts 1/n for each, or not at all if `alone`."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            memory: Any = psutil.Process(pid).memory_full_info()
            total += memory.uss if alone else getattr(memory, "pss", memory.uss)
    return total


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, and in some of CUDA's libraries, torch raises a plain RuntimeError.
    symptoms = ["DefaultCPUAllocator", "bad_alloc", "CUDA error: out of memory", "_ALLOC_FAILED"]
    symptoms += ["unable to find an engine"]  # cuDNN, when no algorithm's workspace fits
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in symptoms)
    )


def keep_freed_memory() -> None:
    """glibc would hand big activations back to the kernel, and fault them in on every step."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 1 << 30)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 30)


def return_freed_blocks() -> None:
    """For FSDP on a CPU, whose freed buffers glibc would keep, at twice the memory in use."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 1 << 20)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 26)
        trim_heap()


def trim_heap() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def release_memory() -> None:
    """After loading data, and between trials and jobs, so that each starts as the first did."""
    gc.collect()
    # Freeing waits for the GPU, which after an error may be in a collective that never ends.
    if not (sys.exception() and torch.distributed.is_initialized()):
        torch.cuda.empty_cache()
    trim_heap()
