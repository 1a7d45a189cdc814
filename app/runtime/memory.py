"""How much memory a run holds, and what happens where it ends."""

import ctypes
import gc
import multiprocessing
import os
import platform
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from app.runtime.machine import free_bytes
from app.runtime.plain import Runtime

# The share of a device's memory that a probe leaves for fragmentation.
_MARGIN = 0.05
# The host's free memory also serves the loading workers, the file cache and other programs.
_SHARE_OF_THE_HOST = 0.75
_LONG_MESSAGE = 2**18  # numbers
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt(3)
_OF_THE_ALLOCATOR = {
    "allocated_bytes": "allocated_bytes.all.current",
    "allocated_peak_bytes": "allocated_bytes.all.peak",
    "reserved_bytes": "reserved_bytes.all.current",
    "reserved_peak_bytes": "reserved_bytes.all.peak",
    "allocator_retries": "num_alloc_retries",
}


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


class MemoryGauge:
    """Of the fullest node and the fullest GPU, from now on."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._host_peak = 0
        self._on_gpu = runtime.device.type == "cuda"
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_accumulated_memory_stats()

    def read(self) -> dict[str, int | None]:
        """Every rank must ask."""
        ranks = self._runtime.ranks
        pids = [os.getpid(), *worker_pids(), *(ranks.started_by if ranks.is_main else ())]
        stats = torch.cuda.memory_stats() if self._on_gpu else {}
        device = {name: stats.get(key, 0) for name, key in _OF_THE_ALLOCATOR.items()}
        placement = self._runtime.placement
        of_nodes = np.zeros(placement.nodes)
        of_nodes[ranks.rank // placement.ranks_a_node] = held_bytes(pids)
        host = int(ranks.all_reduce_sum_async(of_nodes)().max())
        self._host_peak = max(self._host_peak, host)
        most = ranks.all_reduce_max(list(device.values()))
        return {"host_bytes": host, "host_peak_bytes": self._host_peak} | {
            name: value if self._on_gpu else None for name, value in zip(device, most, strict=True)
        }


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


def figures(device: torch.device) -> str:
    if device.type != "cuda":
        return f"this rank holds {_size(held_bytes([os.getpid()]))}; {_size(free_bytes())} is free"
    free, total = torch.cuda.mem_get_info()
    return (
        f"at the peak {_size(torch.cuda.max_memory_allocated())} was allocated and "
        f"{_size(torch.cuda.max_memory_reserved())} reserved; {_size(free)} of the GPU's "
        f"{_size(total)} is free"
    )


def allocate_nccl_buffers(runtime: Runtime) -> None:
    """NCCL takes them at its first collective, outside torch's allocator. Every rank must ask.

    A probe talks to no other rank, and would count their room as its own.
    """
    if runtime.device.type == "cpu":
        return
    # By default, NCCL puts off the buffers of each algorithm until a message needs that one.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    ranks = runtime.ranks
    ranks.all_reduce_sum_into(torch.zeros(1, device=runtime.device))
    if runtime.config.exact:  # each pair of ranks has buffers of its own, more for a long message
        rows = torch.zeros(1, ranks.size * _LONG_MESSAGE, device=runtime.device)
        ranks.scatter_columns(rows, [1] * ranks.size)
    runtime.synchronize()


@contextmanager
def with_margin(runtime: Runtime) -> Iterator[None]:
    """Within, allocations fail a little before the memory is really gone."""
    if runtime.device.type == "cuda":
        size = int(_MARGIN * torch.cuda.mem_get_info()[1])
        ballast = torch.empty(size, dtype=torch.uint8, device=runtime.device)
        try:
            yield
        finally:
            del ballast
    elif sys.platform == "linux":
        # Linux would grant the allocation, and kill the process once it is used.
        before = resource.getrlimit(resource.RLIMIT_DATA)
        share = _SHARE_OF_THE_HOST * free_bytes() / runtime.placement.ranks_a_node
        limit = psutil.Process().memory_info().data + int(share)
        lowest = min(value for value in (limit, *before) if value != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_DATA, (lowest, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
    else:
        yield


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


@contextmanager
def allocator_history(runtime: Runtime) -> Iterator[None]:
    """A snapshot taken within also shows when each block was allocated, and by which line."""
    if runtime.device.type != "cuda":
        yield
        return
    # torch documents these two functions, in spite of their underscores.
    torch.cuda.memory._record_memory_history(max_entries=100_000, stacks="python")
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def write_snapshot(runtime: Runtime, folder: Path) -> Path | None:
    """For pytorch.org/memory_viz. There is none of a CPU."""
    if runtime.device.type != "cuda":
        return None
    path = folder / f"memory-rank{runtime.ranks.rank}.pickle"
    torch.cuda.memory._dump_snapshot(str(path))
    return path


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
