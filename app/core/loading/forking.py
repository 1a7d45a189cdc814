"""Keeping forked processes from sharing a dataset's open files.

Many datasets open their file on first use, so that each worker gets its own. A file that was opened
before the fork has one read position for all workers, so they read each other's bytes.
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
import torch

from app.core.system.signals import exit_with_parent, signals_held
from app.errors import Failure, Refusal, describe

T = TypeVar("T")
Fallback = TypeVar("Fallback")
_BUSY_SHARE = 0.01  # a child that uses less than this share of a CPU counts as idle
_MOST_IDLE_SECONDS = 60


def call_in_fork(read: Callable[[], T], most_idle_seconds: float | None = None) -> T:
    """Call `read` in a fork of this process, so that what it opens is never open here.

    Return its result. Raise `TimeoutError` if the child is idle for `most_idle_seconds`.
    """
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def report() -> None:
        reopen_inherited_files()
        exit_with_parent()
        try:
            # The pipe's own pickler would share tensors' memory with this process, which then ends.
            writer.send_bytes(pickle.dumps(read()))
        except Exception as error:
            reported = error if isinstance(error, Refusal) else Failure(describe(error))
            writer.send_bytes(pickle.dumps(reported))

    child = context.Process(target=report, daemon=True)
    with signals_held():  # the child needs no signals, since it is always killed below
        child.start()
    writer.close()
    try:
        with reader:
            cpu_seconds = 0.0
            # A busy child gets more time: a first read may fill a cache, which must not be left
            # half written.
            while not reader.poll(most_idle_seconds):
                before, cpu_seconds = cpu_seconds, sum(psutil.Process(child.pid).cpu_times()[:4])
                if cpu_seconds - before < _BUSY_SHARE * (most_idle_seconds or 0):
                    raise TimeoutError
            outcome: T = pickle.loads(reader.recv_bytes())
    except EOFError:
        raise Failure(
            "error: the process that read a first sample of the data crashed. To find the cause, "
            "read a sample of the dataset in plain Python."
        ) from None
    finally:
        child.kill()
        child.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def try_in_fork(read: Callable[[], T], fallback: Fallback) -> T | Fallback:
    """Call `read` in a fork that cannot disturb this process. Return `fallback` if it fails."""

    def trial() -> T:
        _drop_inherited_sockets()
        torch.set_num_threads(1)
        return read()

    try:
        return call_in_fork(trial, _MOST_IDLE_SECONDS)
    # `multiprocessing` raises AssertionError if a pool's daemon process starts a child.
    except (Failure, Refusal, OSError, AssertionError):
        return fallback


def _drop_inherited_sockets() -> None:
    """Replace every socket of a forked process with /dev/null.

    If the child used its parent's TLS or database connection, it would break that connection.
    """
    devnull = os.open(os.devnull, os.O_RDONLY)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.dup2(devnull, descriptor)


def reopen_inherited_files() -> None:
    """Give a forked process its own read position in each file that it has inherited.

    The user's `__init__`, `__len__` or sampler may have opened such files before the fork.
    """
    for link in list(Path("/proc/self/fd").glob("*")):  # only Linux has this folder
        with suppress(OSError):
            descriptor = int(link.name)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            is_readable = flags in (os.O_RDONLY, os.O_RDWR)
            if descriptor > 2 and is_readable and stat.S_ISREG(os.fstat(descriptor).st_mode):
                own = os.open(link, flags)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                os.close(own)
