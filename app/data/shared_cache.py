"""Cache a few decoded shards in memory that a rank shares with the workers that it forks.

Each micro-batch mixes all of a rank's open shards, so with caches of their own, the workers would
each read and decode every shard.
"""

import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from app.core.system.machine import file_in_memory

Shard = TypeVar("Shard")
T = TypeVar("T")
# A slot has its shard's number, the times at which that was stored and last used, and its region
# of the content file: the offset, the bytes in use and the bytes reserved.
_SLOT = np.dtype(
    [(name, np.int64) for name in ("shard", "stored", "used", "start", "size", "room")]
)
_EMPTY = -1


class SharedCache(Generic[Shard]):
    """A cache of shards across forked processes, which evicts the least recently used.

    Its files have no names, so a killed process leaves nothing behind.
    """

    def __init__(
        self, slots: int, load: Callable[[int], Any], parse: Callable[[memoryview], Shard]
    ) -> None:
        """Make room for `slots` shards.

        `load` returns a shard as bytes, and `parse` turns those into the object that `use` gives.
        """
        self._load, self._parse = load, parse
        self._slots = np.frombuffer(mmap.mmap(-1, slots * _SLOT.itemsize), _SLOT)
        self._slots["shard"] = _EMPTY
        self._stored, self._used = self._slots["stored"], self._slots["used"]
        # The locks have a file of their own, since closing any map of a file would drop its locks.
        # Byte 0 guards the slots, and byte 1 + n is held by the process that loads shard n.
        self._locks = tempfile.TemporaryFile()  # noqa: SIM115
        self._file = file_in_memory()
        self._content = memoryview(b"")
        # Private to this process. For each shard: its slot, when it was stored, and its parse.
        self._parsed: dict[int, tuple[int, int, Shard]] = {}
        self.evictions = 0  # by this process

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (len(self._slots), self._load, self._parse)

    def use(self, shard: int, take: Callable[[Shard], T]) -> T:
        """Return `take(parsed_shard)`, and load the shard first if it is not cached.

        `take` must copy what it returns, since the shard may be overwritten afterwards.
        """
        is_loader, content = False, None
        try:
            while True:
                fcntl.lockf(self._locks, fcntl.LOCK_EX, 1)
                try:
                    if content is not None:
                        self._store(shard, memoryview(content).cast("B"))
                    if (found := self._find(shard)) is not None:
                        return take(found)
                finally:
                    fcntl.lockf(self._locks, fcntl.LOCK_UN, 1)
                if is_loader:
                    content = self._load(shard)
                else:  # another process may be loading it, so look again after the wait
                    fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, 1 + shard)
                    is_loader = True
        finally:
            if is_loader:
                fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 1 + shard)

    def _find(self, shard: int) -> Shard | None:
        """Return the parsed shard and mark it as used, or return None if it is not cached."""
        known = self._parsed.get(shard)
        if known is None or self._stored[known[0]] != known[1]:
            if not len(holding := np.flatnonzero(self._slots["shard"] == shard)):
                return None
            slot = int(holding[0])
            _, stored, _, start, size, _ = self._slots[slot].item()
            self._parsed = {n: each for n, each in self._parsed.items() if each[0] != slot}
            known = self._parsed[shard] = slot, stored, self._parse(self._view(start, size))
        self._used[known[0]] = time.monotonic_ns()
        return known[2]

    def _store(self, shard: int, content: memoryview) -> None:
        """Write the shard into the least recently used slot."""
        slot = self._slots[self._used.argmin()]
        self.evictions += int(slot["shard"] != _EMPTY)
        slot["shard"], slot["stored"] = _EMPTY, time.monotonic_ns()
        if len(content) > slot["room"]:
            # Pages that are never written take no memory, so the room can be generous.
            pages = 2 * len(content) // mmap.PAGESIZE + 1
            slot["start"] = os.fstat(self._file.fileno()).st_size
            slot["room"] = pages * mmap.PAGESIZE
            self._file.truncate(slot["start"] + slot["room"])
        self._view(slot["start"], len(content))[:] = content
        slot["shard"], slot["size"] = shard, len(content)

    def _view(self, start: int, size: int) -> memoryview:
        """Return a part of the content file, and map the file again if it has grown."""
        if start + size > len(self._content):
            self._parsed.clear()  # or they would keep old maps open, each with a file descriptor
            self._content = memoryview(mmap.mmap(self._file.fileno(), 0))
        return self._content[start : start + size]
