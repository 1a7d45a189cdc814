"""Keeping a dataset's open files out of the hands of more than one process.

Many datasets open their file on first use, so that each worker gets its own. A file that was opened
before the fork has one read position for all of them, and they read each other's bytes.
"""

import fcntl
import multiprocessing
import os
import pickle
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from app.core.system.signals import exit_with_parent, signals_held
from app.errors import Failure, Refusal, describe

T = TypeVar("T")
_BUSY_SHARE = 0.01  # of a processor; a loop that only waits takes less


def in_child(read: Callable[[], T], most_idle_seconds: float | None = None) -> T:
    """Call `read` in a fork of this process, so that what it opens is never open here."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def report() -> None:
        reopen_inherited_files()
        exit_with_parent()
        try:
            # Plain pickling: the pipe's own would share tensors with a process that is gone.
            writer.send_bytes(pickle.dumps(read()))
        except Exception as error:
            told = error if isinstance(error, Refusal) else Failure(describe(error))
            writer.send_bytes(pickle.dumps(told))

    child = context.Process(target=report, daemon=True)
    with signals_held():  # it is killed below, whatever ends the wait
        child.start()
    writer.close()
    try:
        with reader:
            worked = 0.0
            # A first read may fill a cache, which must not be cut off half written.
            while not reader.poll(most_idle_seconds):
                before, worked = worked, sum(psutil.Process(child.pid).cpu_times()[:4])
                if worked - before < _BUSY_SHARE * (most_idle_seconds or 0):
                    raise TimeoutError
            outcome: T = pickle.loads(reader.recv_bytes())
    except EOFError:
        raise Failure("error: the process that read a first sample of the data crashed.") from None
    finally:
        child.kill()
        child.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def drop_inherited_sockets() -> None:
    """After a fork: a word over the parent's TLS or database connection would break it."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):
            if number > 2 and stat.S_ISSOCK(os.fstat(number).st_mode):
                os.dup2(nothing, number)


def reopen_inherited_files() -> None:
    """After a fork, for what the user's own `__init__`, `__len__` or sampler has opened."""
    for link in list(Path("/proc/self/fd").glob("*")):  # Linux alone has this folder
        with suppress(OSError):
            number = int(link.name)
            flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            is_read = flags in (os.O_RDONLY, os.O_RDWR)
            if number > 2 and is_read and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(link, flags)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, inheritable=False)
                os.close(own)
