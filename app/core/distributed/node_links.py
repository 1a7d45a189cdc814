"""Sockets between the ranks of one machine, for the small messages that each step sends.

gloo hands a message from thread to thread, which takes a millisecond or two when all cores are
busy. Here the calling thread writes it straight to each other rank.
"""

import os
import socket
import struct
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from app.core.distributed.ranks import Ranks

MOST_RANKS = 16  # each rank writes to all others
# With these limits, all unread messages fit a socket's buffer, so two writers cannot block each
# other.
MOST_BYTES, _MOST_UNREAD, _BUFFER_BYTES = 2**13, 8, 2**17
_NUMBER = struct.Struct("I")


class NodeLinks:
    """Exchanges short messages among all ranks. Every rank must make the same calls."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self._rank, self._sockets = rank, sockets
        for link in sockets.values():
            link.settimeout(None)  # a library may have set a default, and a rank may wait long
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._readers = {other: link.makefile("rb") for other, link in sorted(sockets.items())}
        self._unread: deque[dict[int, bytes]] = deque()  # each holds only this rank's message yet
        # A forked worker must not keep the sockets open, or this rank's death would go unseen.
        os.register_at_fork(after_in_child=self._close)

    def exchange(self, message: bytes) -> Callable[[], list[bytes]]:
        """Send a message to all ranks, and return a function that waits for all ranks' messages."""
        if len(self._unread) == _MOST_UNREAD:
            self._read_oldest()
        framed = _NUMBER.pack(len(message)) + message
        for link in self._sockets.values():
            link.sendall(framed)
        by_rank = {self._rank: message}
        self._unread.append(by_rank)

        def wait() -> list[bytes]:
            while len(by_rank) <= len(self._sockets):
                self._read_oldest()
            return [by_rank[rank] for rank in range(len(by_rank))]

        return wait

    def _read_oldest(self) -> None:
        by_rank = self._unread[0]
        for other, reader in self._readers.items():
            if other not in by_rank:  # a signal may have interrupted an earlier call's wait
                if len(header := reader.read(_NUMBER.size)) < _NUMBER.size:
                    raise ConnectionError(f"rank {other} has closed its connection")
                by_rank[other] = reader.read(*_NUMBER.unpack(header))
        self._unread.popleft()

    def _close(self) -> None:
        for link in self._sockets.values():
            if (descriptor := link.detach()) >= 0:
                os.close(descriptor)


def link_ranks(ranks: Ranks) -> NodeLinks | None:
    """Connect all ranks, or return None if they share no folder, as in separate containers."""
    with ExitStack() as cleanup:
        sockets: dict[int, socket.socket] = {}
        listener, address = cleanup.enter_context(socket.socket(socket.AF_UNIX)), None
        with suppress(OSError):
            # Only this user can enter the folder.
            path = f"{cleanup.enter_context(tempfile.TemporaryDirectory(prefix='samerun-'))}/rank"
            listener.bind(path)
            listener.listen(ranks.size)
            address = path
        addresses: list[Any] = ranks.all_gather(address)
        with suppress(OSError, TypeError):
            for other in range(ranks.rank):
                link = socket.socket(socket.AF_UNIX)
                link.connect(addresses[other])
                link.sendall(_NUMBER.pack(ranks.rank))
                sockets[other] = link
        if not all(ranks.all_gather(len(sockets) == ranks.rank)):
            return None
        for _ in range(ranks.rank + 1, ranks.size):
            link, _ = listener.accept()
            sockets[_NUMBER.unpack(link.recv(_NUMBER.size, socket.MSG_WAITALL))[0]] = link
        return NodeLinks(ranks.rank, sockets)
