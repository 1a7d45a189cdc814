"""Helpers for probing what fits in memory, and for showing where the memory has gone."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from app.core.distributed.base import Runtime
from app.core.system.machine import free_bytes
from app.core.system.memory import held_bytes

# The share of a device's memory that a probe leaves for fragmentation.
_MARGIN = 0.05
# The host's free memory also serves the loading workers, the file cache and other programs.
_SHARE_OF_THE_HOST = 0.75
_LONG_MESSAGE = 2**18  # in tensor elements


def describe_usage(device: torch.device) -> str:
    """Say how much memory is used and how much is free, for an out-of-memory message."""
    if device.type != "cuda":
        return f"this rank holds {_size(held_bytes([os.getpid()]))}; {_size(free_bytes())} is free"
    free, total = torch.cuda.mem_get_info()
    return (
        f"at the peak {_size(torch.cuda.max_memory_allocated())} was allocated and "
        f"{_size(torch.cuda.max_memory_reserved())} reserved; {_size(free)} of the GPU's "
        f"{_size(total)} is free"
    )


def allocate_nccl_buffers(runtime: Runtime) -> None:
    """Make NCCL allocate its buffers now. Every rank must call this.

    NCCL allocates them at its first collective, outside torch's allocator. A memory probe runs no
    collectives, so it would otherwise count that memory as free.
    """
    if runtime.device.type == "cpu":
        return
    # By default, NCCL allocates an algorithm's buffers only when a message first needs them.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    ranks = runtime.ranks
    ranks.all_reduce_sum_into(torch.zeros(1, device=runtime.device))
    if runtime.options.exact:
        # Each pair of ranks has buffers of its own, and a long message needs more of them.
        rows = torch.zeros(1, ranks.size * _LONG_MESSAGE, device=runtime.device)
        ranks.scatter_columns(rows, [1] * ranks.size)
    runtime.synchronize()


@contextmanager
def memory_margin(runtime: Runtime) -> Iterator[None]:
    """Make allocations inside the block fail a little before the memory really runs out."""
    if runtime.device.type == "cuda":
        size = int(_MARGIN * torch.cuda.mem_get_info()[1])
        ballast = torch.empty(size, dtype=torch.uint8, device=runtime.device)
        try:
            yield
        finally:
            del ballast
    elif sys.platform == "linux":
        # Without a limit, Linux grants the allocation and kills the process when it is touched.
        before = resource.getrlimit(resource.RLIMIT_DATA)
        share = _SHARE_OF_THE_HOST * free_bytes() / runtime.placement.ranks_per_node
        limit = psutil.Process().memory_info().data + int(share)
        lowest = min(value for value in (limit, *before) if value != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_DATA, (lowest, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
    else:
        yield


@contextmanager
def allocator_history(runtime: Runtime) -> Iterator[None]:
    """Record when, and by which line, GPU memory is allocated, for a snapshot inside the block."""
    if runtime.device.type != "cuda":
        yield
        return
    # torch has no public way to record this history. It documents `_record_memory_history` for
    # that, in spite of the underscore.
    torch.cuda.memory._record_memory_history(max_entries=100_000, stacks="python")
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def write_snapshot(runtime: Runtime, folder: Path) -> Path | None:
    """Write a GPU memory snapshot for pytorch.org/memory_viz. Return its path, or None on a CPU."""
    if runtime.device.type != "cuda":
        return None
    path = folder / f"memory-rank{runtime.ranks.rank}.pickle"
    # The public `memory_snapshot()` returns only the segments, without the allocation history.
    torch.cuda.memory._dump_snapshot(str(path))
    return path


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
