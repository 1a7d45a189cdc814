"""The cores and the memory that this process may really use."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from app.core.distributed.allocation import allocation

_ROOT = Path("/")
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC in memfd_create(2)


def cores_per_rank(ranks_per_node: int, root: Path = _ROOT) -> int:
    """Return how many cores each rank may use, given the affinity, SLURM and cgroup quotas."""
    own = psutil.Process()
    allowed = len(own.cpu_affinity()) if hasattr(own, "cpu_affinity") else os.cpu_count() or 1
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    sharing = 1 if is_slurm_task() else ranks_per_node
    cores = min(allowed, int(granted or allowed)) // sharing
    # A container's quota is for all of its ranks, whoever has started them.
    for quota in _cpu_quotas(root):
        cores = min(cores, int(quota // ranks_per_node))
    return max(1, cores)


def is_slurm_task() -> bool:
    """Tell whether this rank is a SLURM task, whose cores are not shared with other ranks."""
    started = allocation()
    return bool(started and started.starter == "SLURM" and "SLURM_CPUS_PER_TASK" in os.environ)


def free_bytes(root: Path = _ROOT) -> int:
    """Return the free memory of the host, within the limits of this process's cgroups.

    Cached files count as free, since the kernel drops them on demand.
    """
    free = [psutil.virtual_memory().available]
    for group in _cgroups(root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit != ["max"]:
            words = _words(group / "memory.stat")
            held = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            names = ("anon", "shmem") if "anon" in held else ("total_rss", "total_shmem")
            free.append(int(limit[0]) - sum(held.get(name, 0) for name in names))
    return max(0, min(free))


def file_in_memory() -> BinaryIO:
    """Open a file that has no name, so that a kill leaves nothing behind."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # Through libc, since some builds of Python, such as conda's, lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"samerun", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b")


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of each of this process's cgroups that has one."""
    for group in _cgroups(root):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota, period = _words(group / "cpu.max") or version_1 or ("max", "")
        if quota not in ("max", "-1"):
            yield int(quota) / int(period)


def _cgroups(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroups, of version 1 or 2, and of their ancestors."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return
    for line in listing.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        # What is listed as "cpuacct,cpu" may be mounted as "cpu,cpuacct", with a link "cpu".
        for mount in {controllers, *controllers.split(",")}:
            for part in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / part


def _words(path: Path) -> list[str]:
    """Return the words of a file, or none if it cannot be read."""
    return path.read_text().split() if os.access(path, os.R_OK) else []
