"""Examines a rank that makes no progress, and ends it if the whole run has stalled.

This runs in the rank's watcher process. The watchers of all ranks share what they see through a
folder, which is called the board.
"""

import os
import platform
import re
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from app.launch.slurm_job import MAX_REQUEUES, requeue
from app.runs import stalls
from app.runs.folder import RunFolder
from app.runs.stalls import RankStatus

_SECONDS_TO_ANSWER = 30
_SECONDS_TO_FAIL_BY_ITSELF = 10
_MAX_SECONDS_TO_COMPILE = 12 * 3600  # a compiler can hang too, as on a lock file that was left
_COMPILING = re.compile(
    r'/torch/(_dynamo/convert_frame|_inductor/compile_fx|utils/cpp_extension)\.py"'
    r'|/triton/compiler/|/numba/core/compiler\.py"'
)
_DEBUGGED = re.compile(
    r'/bdb\.py", line \d+ in (trace_dispatch|dispatch_\w+)|/pdb\.py", line \d+ in interaction'
    r"|in _?do_wait_suspend"  # the debuggers of VS Code and PyCharm
)


class StuckRank:
    """Tracks one rank from the time its heartbeats stop.

    Each look at the rank that finds it stuck is a strike. The run has stalled when every rank has
    `looks` strikes in a row. `beats` is the rank's count of heartbeats so far.
    """

    def __init__(self, settings: dict[str, Any], beats: int, looks: int) -> None:
        self._settings, self._looks = settings, looks
        self._board, self._rank = Path(settings["board"]), settings["rank"]
        self._process = psutil.Process(settings["pid"])
        self._seconds_per_look, self._seconds_compiling = settings["seconds"] / looks, 0.0
        self._status = RankStatus(platform.node(), time.time(), beats, strikes=0, stacks="")

    def look(self) -> None:
        """Collect the stacks of the rank and its workers, and post them with one more strike.

        The strikes go back to 0 if the rank is suspended, in a debugger or compiling.
        """
        processes = [self._process, *self._workers()]
        stacks = ""
        is_excused = any(map(_is_suspended, processes))
        if not is_excused:
            stacks = "".join(map(self._stacks_of, processes))
        if _COMPILING.search(stacks):
            self._seconds_compiling += self._seconds_per_look
            is_excused = self._seconds_compiling < _MAX_SECONDS_TO_COMPILE
        if is_excused or _DEBUGGED.search(stacks):
            self._post(0, stacks)
        else:
            self._post(self._status.strikes + 1, stacks)

    def note_progress(self) -> None:
        """Post that the rank is moving again.

        If this watcher just fell silent, those of the waiting ranks would think its node was lost.
        """
        self._post(strikes=0, stacks="")

    def _post(self, strikes: int, stacks: str) -> None:
        self._status = replace(self._status, time=time.time(), strikes=strikes, stacks=stacks)
        with suppress(OSError):  # a full disk must not keep the run alive
            stalls.post(self._board, self._rank, self._status)

    def end_if_stalled(self) -> None:
        """End the rank and this watcher if the run has stalled.

        The first watcher to find the stall reports it for all of them.
        """
        if not stalls.verdict(self._board):
            seconds, count = self._settings["seconds"], self._settings["ranks"]
            # A watcher that has fallen silent has gone down with its node.
            seen = stalls.statuses(self._board, since=time.time() - seconds - _SECONDS_TO_ANSWER)
            seen[self._rank] = self._status
            if any(status.strikes < self._looks for status in seen.values()):
                return
            waited = (self._status.strikes - self._looks) * self._seconds_per_look
            if len(seen) < count and waited < _SECONDS_TO_ANSWER:
                return
            with suppress(OSError):
                if not stalls.claim(self._board):
                    return
            self._report_stall(seen)
        self._end()

    def _report_stall(self, seen: dict[int, RankStatus]) -> None:
        """Save the stacks, mark the run as failed, requeue its SLURM job and post the error."""
        folder, count = RunFolder(self._board.parent), self._settings["ranks"]
        verdict = (
            f"error: the run has made no progress for {self._settings['seconds']:g} s, and "
            f"{stalls.who_is_behind(seen, count)}. The stacks are in {folder.path / 'stacks.txt'}. "
            "If a micro-batch or a save really takes this long, raise train.stall_seconds. Repeat "
            "the command to continue from the last checkpoint."
        )
        job, earlier_stalls = os.environ.get("SLURM_JOB_ID"), 0
        with suppress(OSError):
            stalls.write_stacks(folder.path, seen, count)
            *attempts, latest = folder.result().get("attempts") or [{}]
            earlier_stalls = sum(a["slurm_job"] == job and "stalled" in a for a in attempts)
            attempts.append(latest | {"stalled": True})
            folder.update_result(status="failed", error=verdict, attempts=attempts)
            if job and earlier_stalls < MAX_REQUEUES and requeue():
                verdict += f" The job is requeued ({earlier_stalls + 1} of at most {MAX_REQUEUES})."
            stalls.announce(self._board, verdict)

    def _end(self) -> None:
        """End the rank, and then exit this watcher.

        A rank that still runs Python code gets a signal, and fails as it would from any error. One
        that is stuck in C code is killed.
        """
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(signal.SIGURG)
        deadline = time.monotonic() + _SECONDS_TO_FAIL_BY_ITSELF
        while os.getppid() == self._process.pid and time.monotonic() < deadline:
            time.sleep(0.1)
        if os.getppid() == self._process.pid:
            if not self._settings["is_supervised"]:
                with suppress(OSError):
                    print(stalls.verdict(self._board) or "error: the run hangs.", file=sys.stderr)
            for process in [self._process, *self._workers()]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        Path(self._settings["stacks"]).unlink(missing_ok=True)
        sys.exit()

    def _workers(self) -> list[psutil.Process]:
        """Return the processes that the rank has forked since its watcher started.

        Older children, which a notebook may have, are not the run's.
        """
        workers, own = [], psutil.Process()
        with suppress(psutil.Error):
            for child in self._process.children():
                is_later = (child.create_time(), child.pid) > (own.create_time(), own.pid)
                if is_later and child.cmdline() == self._process.cmdline():
                    workers.append(child)
        return workers

    def _stacks_of(self, process: psutil.Process) -> str:
        """Signal the rank or a worker to dump the stacks of its threads, and return the dump."""
        file = Path(self._settings["stacks"])
        title = "" if process == self._process else f"\nIts worker, process {process.pid}:\n"
        with suppress(psutil.NoSuchProcess, OSError):
            os.truncate(file, 0)
            process.send_signal(signal.SIGURG)
            # Wait for up to a second, until the file has content and has stopped growing.
            sizes = [0]
            while len(sizes) < 50 and not (sizes[-1] and sizes[-1] == sizes[-2]):
                time.sleep(0.02)
                sizes.append(file.stat().st_size)
            return title + (file.read_text(errors="replace") or "It does not answer.\n")
        return ""


def _is_suspended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
