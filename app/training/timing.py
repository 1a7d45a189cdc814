"""Timing real passes of a session whose weights are thrown away afterwards."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from app.config.schema import Config
from app.runtime.memory import release_memory
from app.runtime.plain import Runtime
from app.runtime.ranks import Ranks
from app.training.batches import Share, deal, seeded
from app.training.session import Session
from app.training.splits import Splits
from app.training.step import Stepper
from app.training.watcher import Watcher

Served = Iterator[tuple[Share, Iterator[Any]]]


@dataclass(frozen=True)
class Timing:
    samples_per_second: float
    step_seconds: float
    wait_seconds: float  # of a step, for data
    busy_seconds: float  # of that wait, on this process's CPU

    @property
    def wait_fraction(self) -> float:
        return self.wait_seconds / self.step_seconds


class Timer:
    """All `ranks` must make the same calls, and all get the slowest one's timings."""

    def __init__(self, session: Session, ranks: Ranks, watcher: Watcher | None = None) -> None:
        self.session, self._ranks, self._watcher = session, ranks, watcher or Watcher()
        self._step = 0
        self._waited = self._busy = 0.0
        self.load_as(session.config)

    @cached_property
    def stepper(self) -> Stepper:
        return Stepper(self.session, self._watcher)

    def load_as(self, config: Config) -> None:
        """With full batches alone, so that all steps are alike."""
        size = min(config.dataloader.batch_size, self.session.epochs.length)
        self.session.load_as(config.loading(batch_size=size, drop_last=True))

    def steps(self) -> Served:
        """From an epoch of its own, so that no trial reads what another has left in a cache."""
        epoch = next(self.session.splits.untimed_epochs)
        return self.session.serve_steps(epoch * self.session.epochs.steps, sys.maxsize)

    def train(self, share: Share, batches: Iterator[Any]) -> bool:
        """One step, and whether it made an update."""
        self._step += 1
        self.stepper.optimizer.set_rates(0, 1000)
        return bool(self.stepper.step(self._step, share, batches))

    def evaluation_passes(self) -> Served:
        """One pass on each rank at a time, round and round the largest split that is scored."""
        session, ranks = self.session, self.session.runtime.ranks
        split = max(session.sizes.keys() - {"train"}, key=lambda name: (session.sizes[name], name))
        size, count = session.config.eval_batch_size(ranks.size), session.sizes[split]
        indices = np.arange(min(size * ranks.size, count))
        return session.loaders[split].serve(
            deal(seeded((indices + start) % count, 0), size, ranks, 0)
            for start in itertools.count(0, len(indices))
        )

    def score(self, share: Share, batches: Iterator[Any]) -> None:
        for micro_batch, batch in zip(share.micro_batches, batches, strict=True):
            self.session.forward(micro_batch, batch)

    def training(self, seconds: float) -> Timing:
        if not self._step:
            # A slow first step would let the workers get ahead, and flatter the steps after it.
            self.train(*next(self.steps()))
        return self._time(self.steps(), self.train, seconds)

    def evaluation(self, seconds: float) -> Timing:
        with self.session.scoring():
            return self._time(self.evaluation_passes(), self.score, seconds)

    def _time(self, served: Served, work: Callable[..., object], seconds: float) -> Timing:
        """Workers deliver in waves, so whole waves are timed, after one that starts them."""
        first = next(served)
        wave = max(1, -(-self.session.config.dataloader.workers // len(first[0].micro_batches)))
        for share, batches in itertools.chain([first], itertools.islice(served, wave - 1)):
            work(share, batches)
        self.session.runtime.wait()
        self._ranks.highest([0])
        began, steps, self._waited, self._busy = time.perf_counter(), 0, 0.0, 0.0
        while not steps or not self._ranks.highest([time.perf_counter() - began > seconds])[0]:
            for share, batches in itertools.islice(served, wave):
                work(share, self._waiting_for(batches))
                steps += 1
        self.session.runtime.wait()
        each = (time.perf_counter() - began) / steps
        own = Timing(first[0].batch_size / each, each, self._waited / steps, self._busy / steps)
        return max(self._ranks.gather(own), key=lambda timing: timing.wait_seconds)

    def _waiting_for(self, batches: Iterator[Any]) -> Iterator[Any]:
        began, busy = time.perf_counter(), time.thread_time()
        for batch in batches:
            self._waited += time.perf_counter() - began
            self._busy += time.thread_time() - busy
            yield batch
            began, busy = time.perf_counter(), time.thread_time()


@contextmanager
def rehearsing(
    config: Config, runtime: Runtime, splits: Splits, watcher: Watcher | None = None
) -> Iterator[Timer]:
    """A copy of the model, on which each rank runs its share of a batch by itself."""
    ranks, rehearsal = runtime.ranks, runtime.rehearsal()
    alone = replace(
        config.loading(
            batch_size=-(-config.dataloader.batch_size // ranks.size),
            micro_batch_size=config.micro_batch_size(ranks.size),
            drop_last=False,
        ),
        # The norm of a sharded gradient needs the other ranks.
        train=replace(config.train, clip_norm=None),
    )
    release_memory()
    with closing(Session(alone, rehearsal, splits)) as session:
        yield Timer(session, ranks, watcher)
