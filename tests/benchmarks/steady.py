"""The speeds of endless runs that take turns, so that a slow spell touches them all alike.

A run is frozen together with its workers, which would otherwise get ahead between its turns.
turns.py uses up that lead instead, for which it must know the workers and the prefetch beforehand.
"""

import os
import signal
import time

import numpy as np

from tests.harness import finish, wait_until

# Workers get ahead during the slow first step, which flatters deep queues at the start.
LEAD_IN_SECONDS = 1.5
TURNS, TURN_SECONDS = 12, 0.3


class StepCounter:
    """A callback that shows the step to another process."""

    def __init__(self, path):
        self._step = np.memmap(path, np.int64)

    def on_step(self, run):
        self._step[0] = run.step


class _Runner:
    def __init__(self, bench, name, overrides):
        path = bench.path / f"{name}.step"
        self._step = np.memmap(path, np.int64, "w+", shape=1)
        self._process = bench.start(
            f"{overrides} name={name} train.max_steps=100000000 "
            f"+callbacks.count._target_={__name__}.StepCounter +callbacks.count.path={path}"
        )
        wait_until(lambda: self._step[0] or self._process.poll() is not None)
        assert self._step[0], self._process.communicate()[0]
        time.sleep(LEAD_IN_SECONDS)
        os.killpg(self._process.pid, signal.SIGSTOP)
        self._first, self._seconds = int(self._step[0]), 0.0

    def take_a_turn(self):
        began = time.perf_counter()
        os.killpg(self._process.pid, signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        os.killpg(self._process.pid, signal.SIGSTOP)
        self._seconds += time.perf_counter() - began

    def end(self):
        """Its steps a second."""
        speed = (int(self._step[0]) - self._first) / self._seconds
        os.killpg(self._process.pid, signal.SIGCONT)
        self._process.send_signal(signal.SIGINT)
        finish(self._process, 128 + signal.SIGINT)
        return speed


def steps_a_second(bench, overrides_by_name):
    runners = {name: _Runner(bench, name, each) for name, each in overrides_by_name.items()}
    for _ in range(TURNS):
        for runner in runners.values():
            runner.take_a_turn()
    return {name: runner.end() for name, runner in runners.items()}
