"""Asks the process that holds a folder's lock to stop, by a file in that folder.

A file reaches the process on any machine, and unlike a process id it cannot come to mean another.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app.errors import refusing_unwritable

_REQUEST = ".cancel"
_SECONDS_BETWEEN_LOOKS = 1


def request_stop(folder: Path) -> None:
    with refusing_unwritable():
        (folder / _REQUEST).touch()


def was_cancelled(folder: Path) -> bool:
    """Tell whether the folder has been cancelled since its job was last started or submitted."""
    return os.access(folder / _REQUEST, os.F_OK)


def clear_request(folder: Path) -> None:
    if was_cancelled(folder):
        with refusing_unwritable():
            (folder / _REQUEST).unlink()


@contextmanager
def stopping_on_request(folder: Path) -> Iterator[None]:
    """Within the block, treat a request as a Ctrl-C. Call this once the folder is locked."""
    clear_request(folder)
    if threading.current_thread() is not threading.main_thread():
        yield  # the signal would reach other code, since Python gives it to the main thread
        return
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            # A shell's background job ignores the signal, except while a run catches it.
            if was_cancelled(folder) and callable(signal.getsignal(signal.SIGINT)):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                return

    threading.Thread(target=watch, name="cancel", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
