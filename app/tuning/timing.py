"""Times real steps on a model whose weights are thrown away afterwards."""

import itertools
import math
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.ranks import Ranks
from app.core.loading.bad_samples import BadSample
from app.core.loading.batches import LocalBatch, split_batch, with_sample_seeds
from app.core.loading.forking import call_in_fork
from app.core.stop_sync import StopSync
from app.core.system.memory import release_memory
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observer, Observers
from app.runs.monitoring.stopwatch import Stopwatch, Timing
from app.training.data.data_loaders import DataLoaders
from app.training.data.splits import Splits
from app.training.evaluation import score_batch
from app.training.model.wrapped import WrappedModel
from app.training.optim.updates import Optimizers
from app.training.progress import Progress
from app.training.step import TrainStep


class StepTimer:
    """Builds a throwaway model with its loaders, and times its training or evaluation.

    All `ranks` must make the same calls. All get the timing of the rank that waited longest for
    data.
    """

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        splits: Splits,
        ranks: Ranks,
        *observers: Observer,
        folder: Path | None = None,
    ) -> None:
        self.loaders = DataLoaders(config, splits, runtime)
        self.model = WrappedModel(self.loaders, runtime, folder)
        self._length = self.loaders.length(config.train)
        self.stopwatch = Stopwatch()
        self._ranks, self._observer = ranks, Observers(*observers, self.stopwatch)
        self._is_warm = False
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Switch to the config's `dataloader` settings, with endless steps and full batches."""
        self.config = config
        size = min(config.dataloader.batch_size, self.loaders.epochs.length)
        endless = replace(config, train=replace(config.train, max_steps=sys.maxsize))
        endless = endless.with_dataloader(
            eval_batch_size=config.eval_batch_size(self.model.runtime.ranks.size)
        )
        self.loaders.configure(endless.with_dataloader(batch_size=size, drop_last=True))

    def train_steps(self) -> Iterator[StepMetrics]:
        """Run one training step for each item taken, starting at an epoch not yet timed."""
        epoch = next(self.loaders.splits.untimed_epochs)
        for number, step in enumerate(itertools.count(self.loaders.epochs.first_step(epoch))):
            self._observer.on_phase("data")
            # Count from 0 and wrap around, to stay within the steps that the schedule covers.
            number %= self._length.steps
            progress = Progress(number, self._length.steps, epoch=0, step_in_epoch=number)
            metrics = self._train_step(self.loaders.train_batch(step), progress)
            self._observer.on_step(metrics)
            yield metrics

    def eval_passes(self) -> Iterator[LocalBatch]:
        """Run one evaluation pass on each rank for each item taken."""
        self.model.module.progress = Progress(
            0, self._length.steps, 0, split=_largest_scored_split(self.loaders)
        )
        for batch in _eval_batches(self.loaders, self.model.runtime.ranks):
            self._observer.on_phase("data")
            batch.inputs = list(batch.inputs)
            if isinstance(batch.inputs[0], BadSample):
                raise batch.inputs[0]
            self._observer.on_phase("forward")
            list(score_batch(self.model, batch))
            self.stopwatch.count_step(batch.global_size)
            yield batch

    def training(self, seconds: float) -> Timing:
        """Time training steps for about this many seconds."""
        if not self._is_warm:
            # Workers get ahead during the slow first step, so the next steps would look too fast.
            next(self.train_steps())
            self._is_warm = True
        ranks = self.model.runtime.ranks.size
        passes = math.ceil(self.loaders.config.micro_batches(ranks) / ranks)
        return self._time(self.train_steps(), passes, seconds)

    def evaluation(self, seconds: float) -> Timing:
        """Time evaluation passes for about this many seconds."""
        with self.model.eval_mode():
            return self._time(self.eval_passes(), 1, seconds)

    def reading(self, seconds: float, evaluating: bool) -> Timing:
        """Time only the reading of batches, in a fork of this process."""
        first = self.loaders.epochs.first_step(next(self.loaders.splits.untimed_epochs))
        config = replace(self.loaders.config, channels_last=False)

        def read() -> Timing | None:
            on_host = Runtime(Placement(), Ranks(), RuntimeOptions())  # a fork cannot use the GPU
            loaders = DataLoaders(config, self.loaders.splits, on_host)
            training = map(loaders.train_batch, itertools.count(first))
            stopwatch, end = Stopwatch(), time.perf_counter() + seconds
            stopwatch.on_phase("data")
            batches = _eval_batches(loaders, Ranks()) if evaluating else training
            for number, batch in enumerate(batches):
                list(batch)
                stopwatch.count_step(batch.global_size)
                if number and time.perf_counter() > end:
                    break
            return stopwatch.overall()

        timings = filter(None, self._ranks.all_gather(call_in_fork(read)))
        return max(timings, key=lambda timing: timing.wait_seconds)

    def close(self) -> None:
        self.loaders.close()

    @cached_property
    def _train_step(self) -> TrainStep:
        model, config = self.model, self.config
        optimizers = Optimizers(config, self._length, model.module, model.runtime)
        stop_sync = StopSync(model.runtime.ranks)
        train_step = TrainStep(self.loaders, model, optimizers, stop_sync, self._observer)
        train_step.hooks.call("before_training", Progress(0, self._length.steps, epoch=0))
        return train_step

    def _time(self, steps: Iterator[object], passes_per_step: int, seconds: float) -> Timing:
        """Run steps until `seconds` have passed on any rank, and return their timing."""
        # Workers deliver their batches in waves, so time whole waves, after one that starts them.
        wave = max(1, math.ceil(self.config.dataloader.workers / passes_per_step))
        run_steps(steps, wave)
        self.model.runtime.synchronize()
        self._ranks.barrier()
        mark, end = self.stopwatch.mark(), time.perf_counter() + seconds
        run_steps(steps, wave)
        while not self._ranks.is_true_on_any(time.perf_counter() > end):
            run_steps(steps, wave)
        self.model.runtime.synchronize()
        timings = filter(None, self._ranks.all_gather(self.stopwatch.since(mark)))
        return max(timings, key=lambda timing: timing.wait_seconds)


def _eval_batches(loaders: DataLoaders, ranks: Ranks) -> Iterator[LocalBatch]:
    """Cycle for ever through the largest scored split, in batches of one pass for each rank."""
    sizes, size = loaders.splits.scored_sizes, loaders.config.eval_batch_size(ranks.size)
    split = _largest_scored_split(loaders)
    indices = np.arange(min(size * ranks.size, sizes[split]))
    return loaders.by_split[split].load(
        split_batch(with_sample_seeds((indices + start) % sizes[split], 0), size, ranks, 0)
        for start in itertools.count(0, len(indices))
    )


def _largest_scored_split(loaders: DataLoaders) -> str:
    sizes = loaders.splits.scored_sizes
    return max(sizes, key=lambda name: (sizes[name], name))


def run_steps(steps: Iterator[object], count: int) -> None:
    for _ in range(count):
        next(steps)


@contextmanager
def dry_run(
    config: Config, runtime: Runtime, splits: Splits, *observers: Observer
) -> Iterator[StepTimer]:
    """Yield a timer on which each rank runs its share of a batch alone, on a copy of the model."""
    ranks = runtime.ranks
    alone = config.with_dataloader(
        batch_size=math.ceil(config.dataloader.batch_size / ranks.size),
        micro_batch_size=config.micro_batch_size(ranks.size),
        drop_last=False,
    )
    release_memory()
    with closing(StepTimer(alone, runtime.for_dry_run(), splits, ranks, *observers)) as timer:
        yield timer
