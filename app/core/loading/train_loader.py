"""Loading a rank's part of the global batch of any training step."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from app.core.distributed.base import Runtime
from app.core.loading.bad_samples import BadSample
from app.core.loading.batches import GlobalBatch, HeldInputs, LocalBatch, MicroBatch, split_evenly
from app.core.loading.loader import Loader
from app.core.loading.order.epochs import Epochs
from app.core.loading.order.shards import ShardEpochs
from app.core.seeding import derive
from app.errors import Failure, describe


class TrainLoader:
    """Cuts each step's global batch into micro-batches, and loads those of this rank.

    It holds no position, so a run that continues only has to ask for its next step:

        for step in range(first_step, total_steps):
            for micro_batch, inputs in train_loader.batch(step):
                ...
    """

    def __init__(
        self,
        epochs: Epochs,
        loader: Loader,
        runtime: Runtime,
        seed: int,
        total_steps: int,
        micro_batch_size: Callable[[int], int],
        reads_across_epochs: bool = True,
        dry_run_ranks: int = 1,
    ) -> None:
        """Load the batches that `epochs` chooses, through `loader`.

        `micro_batch_size` maps the size of a global batch to the largest micro-batch size.
        With `reads_across_epochs`, workers read on into the next epoch, so that it does not begin
        with a wait. They must then be persistent, and serve nothing else in between.
        With `dry_run_ranks`, each batch is cut down to the share of one among that many ranks.
        """
        self._epochs, self._loader, self._runtime = epochs, loader, runtime
        self._seed, self._total_steps, self._micro_batch_size = seed, total_steps, micro_batch_size
        self._reads_across_epochs, self._dry_run_ranks = reads_across_epochs, dry_run_ranks
        self._readable: MicroBatch | None = None  # one that was read without an error
        self.restart()

    def restart(self) -> None:
        """Drop what has been read ahead, such as after a change of the micro-batch size."""
        self._stream: Iterator[LocalBatch] = iter(())
        self._next_step: int | None = None  # the step whose batch the stream yields next

    def batch(self, step: int) -> LocalBatch:
        """Return a step's batch. Consecutive steps share a stream, in which workers read ahead."""
        if step != self._next_step:
            self._stream = self._batches_from(step)
        self._next_step = step + 1
        batch = next(self._stream)
        checked = partial(self._inputs_or_substitute, batch.bad_samples)
        batch.inputs = map(checked, batch.micro_batches, batch.inputs)
        return batch

    def load_all_inputs(self, batch: LocalBatch) -> LocalBatch:
        """Read all inputs of a batch, so that it can be run several times. It is a collective."""
        inputs = HeldInputs(list(batch.inputs))
        if self._runtime.ranks.is_true_on_any(bool(batch.bad_samples)):
            self._runtime.ranks.raise_first(batch.bad_samples[0] if batch.bad_samples else None)
        return replace(batch, inputs=inputs)

    def split(self, samples: GlobalBatch, micro_batch_size: int, step: int) -> LocalBatch:
        """Cut a step's global batch into micro-batches, without reading them."""
        runtime, count = self._runtime, math.ceil(len(samples) / micro_batch_size)
        if isinstance(self._epochs, ShardEpochs):
            # A short last batch is cut like the others, so that each rank stays in its streams.
            usual_count = math.ceil(self._epochs.batch_size / micro_batch_size)
            count = max(count, min(usual_count, len(samples) // 2))
        seed = derive(self._seed, "step", step)
        return split_evenly(samples, count, runtime.ranks, seed, runtime.interleaves_micro_batches)

    def _batches_from(self, first_step: int) -> Iterator[LocalBatch]:
        epochs = self._epochs_from(first_step)
        streams = [itertools.chain.from_iterable(epochs)] if self._reads_across_epochs else epochs
        for stream in streams:
            yield from self._loader.load(stream)

    def _epochs_from(self, step: int) -> Iterator[Iterator[LocalBatch]]:
        """Yield an iterator of batches for each epoch from `step` on. No inputs are read yet."""
        while step < self._total_steps:
            steps = range(step, self._total_steps)
            yield map(self._local_batch, steps, self._epochs.rest_of_epoch(step))
            step = self._epochs.first_step(self._epochs.epoch_of(step) + 1)

    def _local_batch(self, step: int, samples: GlobalBatch) -> LocalBatch:
        if self._dry_run_ranks > 1:
            samples = samples[: math.ceil(len(samples) / self._dry_run_ranks)]
        return self.split(samples, self._micro_batch_size(len(samples)), step)

    def _inputs_or_substitute(
        self, bad_samples: list[BadSample], micro_batch: MicroBatch, inputs: Any
    ) -> Any:
        """Return the inputs, or those of an earlier micro-batch if they could not be read.

        A rank with a bad sample can then finish its passes, so that all ranks can save together.
        Its error is added to `bad_samples`.
        """
        if not isinstance(inputs, BadSample):
            self._readable = self._readable or micro_batch
            return inputs
        if self._runtime.ranks.size == 1 or self._readable is None:
            raise inputs
        bad_samples.append(inputs)
        substitute = self._loader.read_in_process(self._readable)
        if isinstance(substitute, BadSample):
            raise Failure(describe(inputs))  # the other ranks do not know, so the run cannot save
        return substitute
