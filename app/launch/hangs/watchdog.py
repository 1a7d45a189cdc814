"""train.stall_seconds, on a rank's side: it counts its progress for a process that watches it.

A thread could not do the watching, since a call that hangs may hold the interpreter's lock.
app/launch/hangs/watcher.py is that process.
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
from collections.abc import Iterator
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
    """Tells the watchdog of each phase of training that begins."""

    def on_phase(self, name: str) -> None:
        heartbeat()


@contextmanager
def watched(job: Job, ranks: Ranks) -> Iterator[None]:
    """Within, `heartbeat()` must be called now and then. Every rank must enter."""
    seconds = job.config.train.stall_seconds
    if seconds is None:
        yield
        return
    board = str(ranks.broadcast(job.folder / f"{stalls.BOARD}-{time.time_ns()}"))
    with ExitStack() as undo:
        shared = undo.enter_context(tempfile.TemporaryFile())
        shared.truncate(8)
        beats = memoryview(mmap.mmap(shared.fileno(), 8)).cast("q")
        # Workers inherit this file and the handler that writes their stacks to it.
        stacks = undo.enter_context(tempfile.NamedTemporaryFile("ab", prefix="samerun-stacks-"))
        # The watcher empties it, and tempfile does not really open it for appending.
        fcntl.fcntl(stacks, fcntl.F_SETFL, os.O_APPEND)
        _answer_the_watcher(Path(board), stacks.fileno(), undo)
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
            beats[0] += 1

        undo.enter_context(listening_for_heartbeats(count_heartbeat))
        yield


def _answer_the_watcher(board: Path, stacks: int, undo: ExitStack) -> None:
    """It asks for the stacks with SIGURG, which nothing else uses and which is harmless."""

    def fail_if_stalled(*_: object) -> None:
        if os.getpid() == pid and (verdict := stalls.verdict(board)):
            signal.signal(signal.SIGURG, signal.SIG_IGN)
            _kill(set(multiprocessing.active_children()) - of_the_caller)
            raise Failure(verdict)

    pid, of_the_caller = os.getpid(), set(multiprocessing.active_children())
    if threading.current_thread() is threading.main_thread():
        undo.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, fail_if_stalled))
    faulthandler.register(signal.SIGURG, stacks, all_threads=True, chain=True)
    undo.callback(faulthandler.unregister, signal.SIGURG)


def _kill(workers: set[BaseProcess]) -> None:
    """One that hangs would hang the exit too."""
    torchs = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # which raises when a worker dies
    for worker in workers:
        worker.kill()
        worker.join(timeout=1)
    signal.signal(signal.SIGCHLD, torchs)


def _start_watcher(settings: dict[str, object], beats: int) -> "subprocess.Popen[bytes]":
    path = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with signals_held():  # it stays deaf to what stops the run
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "app.launch.hangs.watcher", json.dumps(settings)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[beats],
        )
