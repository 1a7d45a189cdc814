"""Blocking the signals that stop a run, and ending a process together with its parent."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


@contextmanager
def signals_held() -> Iterator[None]:
    """Block the stopping signals in this thread, within the block.

    Processes that are started meanwhile keep them blocked until they call `release_signals`.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)


def exit_with_parent() -> None:
    """End this process when its parent has ended, even by `kill -9`."""
    # A fork server's child has the server as its parent, and the launcher as its starter.
    parent, starter = os.getppid(), multiprocessing.parent_process()

    def watch() -> None:
        while os.getppid() == parent and (starter is None or starter.is_alive()):
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
