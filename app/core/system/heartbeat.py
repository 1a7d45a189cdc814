"""Telling a watchdog that this process is making progress. Without one, a beat does nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[], None]] = []


def heartbeat() -> None:
    """Report progress. Call it regularly in any loop that may take long."""
    for listener in _listeners:
        listener()


@contextmanager
def listening_for_heartbeats(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` for each heartbeat within the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
