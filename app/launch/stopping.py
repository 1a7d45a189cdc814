"""Turning a signal into a request to stop, which a run obeys once its work is saved."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from app.core.distributed.ranks import Ranks
from app.core.system.signals import STOPPING

# A validation that ends within this time is not cut short.
_SECONDS_OF_GRACE = 2


@dataclass
class Stop:
    """The first signal that came, or 0. The loop looks at it between steps."""

    signal: int = 0
    came_at: float = math.inf
    is_immediate: bool = False  # while there is nothing to save

    def overdue_signal(self) -> int:
        return self.signal if time.monotonic() > self.came_at + _SECONDS_OF_GRACE else 0

    def act_at_once(self) -> None:
        self.is_immediate = True
        if self.signal:
            raise KeyboardInterrupt


class CutShort(KeyboardInterrupt):
    """Raised on all ranks between two passes of a validation, so that they can still save."""


def raise_if_stopped(stop: Stop, ranks: Ranks) -> None:
    """For work that has nothing to save. Every rank must ask, and all stop if one was told to."""
    if number := ranks.all_reduce_max([stop.signal])[0]:
        stop.signal = number
        raise KeyboardInterrupt


@contextmanager
def catching_signals(announce: bool) -> Iterator[Stop]:
    stop = Stop()
    pressed_before = False

    def handle(number: int, frame: object) -> None:
        nonlocal pressed_before
        if not stop.signal:
            stop.signal, stop.came_at = number, time.monotonic()
        if stop.is_immediate or (number == signal.SIGINT and pressed_before):
            stop.is_immediate = False  # what cleans up must not be interrupted in turn
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            pressed_before = True
            # print() may be what the signal interrupted, and its reader may have gone.
            with suppress(OSError):
                os.write(
                    2, b"\nStopping once it is saved. Ctrl-C again stops at once.\n" * announce
                )

    # Python gives signals to the main thread alone.
    caught = set(STOPPING if threading.current_thread() is threading.main_thread() else ())
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        caught.discard(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in caught}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
