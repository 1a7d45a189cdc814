"""Turns a signal into a request to stop, which a run obeys once its work is saved."""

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
    """A request to stop, which a signal handler fills in and the loop checks between steps."""

    signal: int = 0  # the first signal that came, or 0
    came_at: float = math.inf  # when it came, by time.monotonic()
    is_immediate: bool = False  # whether a signal raises at once, as there is nothing to save
    has_had_ctrl_c: bool = False

    def forget(self) -> None:
        """Drop an earlier request, as that of a notebook's earlier cell."""
        self.signal, self.came_at, self.has_had_ctrl_c = 0, math.inf, False

    def overdue_signal(self) -> int:
        """Return the signal if it came long enough ago to cut a validation short, or else 0."""
        return self.signal if time.monotonic() > self.came_at + _SECONDS_OF_GRACE else 0

    def act_at_once(self) -> None:
        """Make signals raise `KeyboardInterrupt` from now on, and raise it if one has come."""
        self.is_immediate = True
        if self.signal:
            raise KeyboardInterrupt


class ValidationInterrupted(KeyboardInterrupt):
    """Stops a validation on all ranks between two passes, so that they can still save."""


def raise_if_stopped(stop: Stop, ranks: Ranks) -> None:
    """Raise `KeyboardInterrupt` on all ranks if any of them got a stop signal.

    This is a collective call, for work that has nothing to save.
    """
    if number := ranks.all_reduce_max([stop.signal])[0]:
        stop.signal = number
        raise KeyboardInterrupt


@contextmanager
def catching_signals(announce: bool, given: Stop | None = None) -> Iterator[Stop]:
    """Record stop signals in the `Stop` that is yielded, instead of letting them end the process.

    A second Ctrl-C raises `KeyboardInterrupt` at once. With `announce`, the first one says so.
    The `Stop` is a new one, unless one is `given`.
    """
    stop = given or Stop()

    def handle(number: int, frame: object) -> None:
        if not stop.signal:
            stop.signal, stop.came_at = number, time.monotonic()
        if stop.is_immediate or (number == signal.SIGINT and stop.has_had_ctrl_c):
            stop.is_immediate = False  # the cleanup that follows must not be interrupted too
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            stop.has_had_ctrl_c = True
            if announce:
                # The signal may have interrupted a print(), and the reader of stderr may be gone.
                with suppress(OSError):
                    os.write(2, b"\nSaving, then stopping. Ctrl-C again stops at once.\n")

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
