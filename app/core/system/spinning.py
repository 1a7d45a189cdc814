"""Stops torch's idle threads from spinning while other programs compete for the cores.

A thread that waits for another spins for milliseconds, which is fastest on a free machine. If the
other has lost its core, nearly all time goes to that. OMP_WAIT_POLICY is read only once, but GNU
OpenMP also stops spinning whenever a process has more of its threads than there are cores. So idle
teams of threads are kept while the machine is busy. They compute nothing, and change no bit.
"""

import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

_SECONDS_BETWEEN_LOOKS = 0.25
# The shares of its time that the training thread waits for a core on a busy and on a free machine.
_BUSY, _FREE = 0.1, 0.03
_MOST_TEAMS = 4
_ENOUGH_FOR_ALL_THREADS = 2**16  # elements, for torch to run an operation in parallel


@contextmanager
def yielding_to_other_programs() -> Iterator[None]:
    """Within the block, stop the spinning whenever this thread has to wait for a core."""
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    threads = torch.get_num_threads()
    if threads == 1 or "OMP_WAIT_POLICY" in os.environ or not statistics.exists():
        yield
        return
    teams = min(_MOST_TEAMS, math.ceil(len(os.sched_getaffinity(0)) / (threads - 1)))
    has_ended = threading.Event()
    threading.Thread(target=_watch, args=(statistics, teams, has_ended), daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _watch(statistics: Path, teams: int, has_ended: threading.Event) -> None:
    def read() -> tuple[float, float]:
        return int(statistics.read_text().split()[1]) / 1e9, time.monotonic()

    is_yielding, (waited, then) = False, read()
    # An executor raises this error once Python has begun to exit.
    with suppress(RuntimeError), ExitStack() as idle_teams:
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            total, now = read()
            share, waited, then = (total - waited) / (now - then), total, now
            if share > _BUSY and not is_yielding:
                for _ in range(teams):  # a team lasts as long as the thread that has used it
                    idle_teams.enter_context(ThreadPoolExecutor(1)).submit(_start_team)
                is_yielding = True
            elif share < _FREE and is_yielding:
                idle_teams.close()
                is_yielding = False


def _start_team() -> None:
    torch.ones(_ENOUGH_FOR_ALL_THREADS * torch.get_num_threads()).neg_()
