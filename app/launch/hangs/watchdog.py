"""The rank's side of `train.stall_seconds`: it counts heartbeats for a process that watches it.

That process is app/launch/hangs/watcher.py. A thread could not do the watching, since a call that
hangs may hold the GIL.
"""

import faulthandler
import fcntl
import json
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

from app.config.job import Job
from app.core.distributed.ranks import Ranks
from app.core.system.heartbeat import heartbeat, listening_for_heartbeats
from app.core.system.signals import signals_held
from app.errors import Failure
from app.runs import stalls
from app.runs.monitoring.observer import Observer


class Heartbeats(Observer):
    """Sends a heartbeat whenever a phase of training begins."""

    def on_phase(self, name: str) -> None:
        heartbeat()


@contextmanager
def watched(job: Job, ranks: Ranks) -> Iterator[Callable[[], None]]:
    """Start a watcher process, which fails the run if its heartbeats stop within the block.

    The block must call `heartbeat()` more often than every `train.stall_seconds`. Entering it is a
    collective call. It yields a function that lets the watcher rest until the next heartbeat.
    """
    seconds = job.config.train.stall_seconds
    if seconds is None:
        yield lambda: None
        return
    board = str(ranks.broadcast(job.folder / f"{stalls.STALL_FOLDER}-{time.time_ns()}"))
    with ExitStack() as undo:
        shared = undo.enter_context(tempfile.TemporaryFile())
        shared.truncate(8)
        beats = memoryview(mmap.mmap(shared.fileno(), 8)).cast("q")
        # Workers inherit this file and the handler that writes their stacks to it.
        stacks = undo.enter_context(tempfile.NamedTemporaryFile("ab", prefix="samerun-stacks-"))
        # The watcher truncates the file, so writes need O_APPEND, which tempfile does not set.
        fcntl.fcntl(stacks, fcntl.F_SETFL, os.O_APPEND)
        _install_signal_handlers(Path(board), stacks.fileno(), undo)
        settings = {
            "board": board,
            "seconds": seconds,
            "pid": os.getpid(),
            "rank": ranks.rank,
            "ranks": ranks.size,
            "beats": shared.fileno(),
            "stacks": stacks.name,
            "is_supervised": bool(ranks.started_by),
        }
        watcher = _start_watcher(settings, shared.fileno())
        undo.callback(watcher.wait)
        undo.callback(watcher.kill)

        def count_heartbeat() -> None:
            beats[0] = abs(beats[0]) + 1

        def rest() -> None:
            beats[0] = -abs(beats[0]) - 1

        undo.enter_context(listening_for_heartbeats(count_heartbeat))
        yield rest


def _install_signal_handlers(board: Path, stacks: int, undo: ExitStack) -> None:
    """On SIGURG, dump all stacks to the file descriptor `stacks`, and fail if the run has stalled.

    The watcher sends SIGURG because nothing else uses it, and it is harmless without a handler.
    """

    def fail_if_stalled(*_: object) -> None:
        if os.getpid() == pid and (verdict := stalls.verdict(board)):
            signal.signal(signal.SIGURG, signal.SIG_IGN)
            _kill_workers(set(multiprocessing.active_children()) - earlier_children)
            raise Failure(verdict)

    pid, earlier_children = os.getpid(), set(multiprocessing.active_children())
    if threading.current_thread() is threading.main_thread():
        previous_handler = signal.signal(signal.SIGURG, fail_if_stalled)
        undo.callback(signal.signal, signal.SIGURG, previous_handler)
    faulthandler.register(signal.SIGURG, stacks, all_threads=True, chain=True)
    undo.callback(faulthandler.unregister, signal.SIGURG)


def _kill_workers(workers: set[BaseProcess]) -> None:
    """Kill the data workers, since one that hangs would hang this process's exit too."""
    # torch's SIGCHLD handler raises when a worker dies, so it is switched off meanwhile.
    torch_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in workers:
        worker.kill()
        worker.join(timeout=1)
    signal.signal(signal.SIGCHLD, torch_handler)


def _start_watcher(settings: dict[str, object], beats: int) -> "subprocess.Popen[bytes]":
    path = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with signals_held():  # the signals that stop the run stay blocked in the watcher
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "app.launch.hangs.watcher", json.dumps(settings)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[beats],
        )
