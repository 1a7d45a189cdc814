"""Training loops that take short turns, so that a slow spell touches them all alike.

On a shared machine the same loop runs at half its speed a minute later. So all contenders are
started first, and each then waits in `Clock.tick` until it is told how many steps to take.
Two processes of one program also differ, by up to a tenth, so each round has new ones.
"""

import faulthandler
import functools
import os
import time
from multiprocessing.connection import Client, Listener

import torch
from hydra.utils import instantiate

_TURN_SECONDS = 0.15
_TURNS_A_ROUND = 6
_SECONDS_TO_START = 300
# Not timed: they use up what the workers loaded while the loop waited, and warm the caches.
_LEAD_IN = 2
_STEPS_OF_TRIALS = 3  # in its first steps, samerun's safeguards run passes of their own


class Clock:
    """In the contender's process, once for each rank."""

    def __init__(self, address):
        self._address, self._line = address, None
        self._left = self._timed = self._began = 0
        self._step = None

    def tick_if_new(self, step):
        """A step may have several passes: for its micro-batches, and for a safeguard's trials."""
        if step != self._step:
            self._step = step
            self.tick()

    @torch.compiler.disable
    def tick(self):
        """Once a step."""
        self._left -= 1
        if self._left == self._timed:
            self._began = _now()
        if self._left <= 0:
            seconds = _now() - self._began
            self._line = self._line or Client(self._address)
            self._line.send(seconds)
            try:
                lead_in, self._timed = self._line.recv()
            except EOFError:
                os._exit(0)
            self._left = lead_in + self._timed


def _now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def as_tuple(batch):
    """Hugging Face's datasets and Parquet files give their columns by name."""
    is_by_name = isinstance(batch, dict) and "label" in batch
    if not is_by_name:
        return batch
    pixels = batch["image"]
    return pixels if pixels.is_floating_point() else (pixels.float() - 72.9) / 90.0, batch["label"]


# The clock is no attribute of the task, since the safeguards' trials would set it back.
_clock_at = functools.cache(Clock)


class Ticking:
    """A task for samerun that ticks, and otherwise is `task`."""

    def __init__(self, address, task):
        self._address, self._task = address, instantiate({"_target_": task})
        if hasattr(self._task, "score_split"):
            self.score_split = self._task.score_split

    def __call__(self, model, batch, progress):
        _clock_at(self._address).tick_if_new(progress.step)
        return self._task(model, as_tuple(batch))


class Contender:
    def __init__(self, folder, name, start, workers=0, ranks=1):
        """`start(address)` starts its processes."""
        self.name, self.workers, self.turns = name, workers, []
        self.label = name  # with the settings by which it differs from others of its name
        self._folder, self._start, self._ranks = folder, start, ranks

    def enter(self):
        address = str(self._folder / f"{time.monotonic_ns()}")
        with Listener(address) as listener:
            self._start(address)
            # One that died at its start would be waited for without end.
            faulthandler.dump_traceback_later(_SECONDS_TO_START, exit=True)
            self._lines = [listener.accept() for _ in range(self._ranks)]
            faulthandler.cancel_dump_traceback_later()
        for line in self._lines:
            line.recv()
        self._steps = _STEPS_OF_TRIALS
        self.take_turn()
        self.turns.pop()

    def take_turn(self):
        for line in self._lines:
            line.send((_LEAD_IN + 2 * self.workers, self._steps))
        seconds = max([line.recv() for line in self._lines])
        self.turns.append(seconds / self._steps)
        self._steps = max(3, round(_TURN_SECONDS / self.turns[-1]))

    def steps_a_second(self):
        return len(self.turns) / sum(self.turns)

    def by_round(self):
        """Its steps a second in each round."""
        starts = range(0, len(self.turns), _TURNS_A_ROUND)
        return [_TURNS_A_ROUND / sum(self.turns[n : n + _TURNS_A_ROUND]) for n in starts]

    def leave(self):
        for line in self._lines:
            line.close()


def race(contenders, rounds):
    """Each name at its best number of workers, after `rounds` rounds at that number."""
    best = {}
    for name in dict.fromkeys(contender.name for contender in contenders):
        entrants = [contender for contender in contenders if contender.name == name]
        if len(entrants) > 1:
            _run_round(entrants, turns=3)
        best[name] = min(entrants, key=lambda entrant: sum(entrant.turns))
        best[name].turns.clear()
    for _ in range(rounds):
        _run_round(best.values(), _TURNS_A_ROUND)
    return best


def _run_round(contenders, turns):
    for contender in contenders:
        contender.enter()
    for _ in range(turns):
        for contender in contenders:
            contender.take_turn()
    for contender in contenders:
        contender.leave()
