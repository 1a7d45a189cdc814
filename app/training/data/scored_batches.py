"""Cuts a set into the batches in which it is scored or predicted."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from app.core.loading.bad_samples import BadSample
from app.core.loading.batches import LocalBatch, Samples, split_at, split_batch, with_sample_seeds
from app.core.loading.loader import Loader
from app.core.seeding import derive
from app.core.system.heartbeat import heartbeat
from app.launch.stopping import ValidationInterrupted
from app.training.data.data_loaders import DataLoaders


def scored_batches(loaders: DataLoaders, key: str, in_global_batches: bool) -> Iterator[LocalBatch]:
    """Return the batches on which a set is scored.

    The whole set is one batch of many micro-batches, unless `in_global_batches` cuts it into
    batches of `dataloader.batch_size`.
    """
    config, ranks, seed = loaders.config, loaders.runtime.ranks, loaders.config.seed
    loaders.check_unchanged()  # now, since `after_split` may undo what `before_split` has done
    if config.debug.overfit:
        loader, samples = loaders.by_split["train"], next(loaders.epochs.rest_of_epoch(0))[:]
    else:
        loader = loaders.by_split[key]
        samples = with_sample_seeds(np.arange(loaders.splits.scored_sizes[key]), seed, key)
    (size, evenly), batch_size = _eval_batching(loaders, key), config.dataloader.batch_size
    if config.debug.eval_batches:
        samples = samples[: config.debug.eval_batches * batch_size]
    batches: Iterable[LocalBatch]
    if isinstance(size, list):  # the sizes of the batches of a data module's batch sampler
        starts = [n for n in itertools.accumulate(size, initial=0) if n < len(samples)]
        batches = [split_at(samples, starts, ranks, derive(seed, key))]
    elif in_global_batches:
        batches = (
            split_batch(samples[n : n + batch_size], size, ranks, derive(seed, key, n), evenly)
            for n in range(0, len(samples), batch_size)
        )
    else:
        batches = [split_batch(samples, size, ranks, derive(seed, key), evenly)]
    return _load_scored(loaders, loader, batches)


def predicted_batches(loaders: DataLoaders, key: str) -> Iterator[LocalBatch]:
    """Return a set's batches for prediction, each with one micro-batch for each rank.

    The indices are made batch by batch, so those of the whole set are never in memory.
    """
    ranks, seed = loaders.runtime.ranks, loaders.config.seed
    count = loaders.splits.scored_sizes[key]
    sizes = _eval_batching(loaders, key)[0]
    size = max(sizes) if isinstance(sizes, list) else sizes

    def batch_from(start: int) -> LocalBatch:
        indices = np.arange(start, min(start + size * ranks.size, count))
        seeds = np.array([derive(seed, "predict", n) >> 1 for n in indices.tolist()])
        batch = split_batch(Samples(indices, seeds), size, ranks, 0, evenly=False)
        # Number and seed micro-batches within the whole set, so the world size has no effect.
        numbers = [start // size + each.index for each in batch.micro_batches]
        batch.micro_batches = [
            replace(each, index=number, seed=derive(seed, "predict pass", number))
            for each, number in zip(batch.micro_batches, numbers, strict=True)
        ]
        return batch

    starts = range(0, count, size * ranks.size)
    return _load_scored(loaders, loaders.by_split[key], map(batch_from, starts))


def batches_in(loaders: DataLoaders, key: str) -> int:
    """Return the number of micro-batches in which a set is scored, over all ranks."""
    size = _eval_batching(loaders, key)[0]
    return len(size) if isinstance(size, list) else -(-loaders.splits.scored_sizes[key] // size)


def _eval_batching(loaders: DataLoaders, key: str) -> tuple[Any, bool]:
    """Return a set's micro-batch size, or a list of sizes, and whether to split evenly.

    The sets of a Lightning data module are split as its own loaders would split them.
    """
    own = loaders.splits.eval_batch_sizes.get(key)
    is_grouped = isinstance(own, list) and loaders.config.is_lightning()
    if is_grouped or (isinstance(own, int) and not loaders.config.dataloader.eval_batch_size):
        return own, False
    return loaders.config.eval_batch_size(loaders.runtime.ranks.size), True


def _load_scored(
    loaders: DataLoaders, loader: Loader, batches: Iterable[LocalBatch]
) -> Iterator[LocalBatch]:
    for batch in loader.load(batches):
        yield replace(batch, inputs=map(partial(_scored_inputs, loaders), batch.inputs))


def _scored_inputs(loaders: DataLoaders, inputs: Any) -> Any:
    """Return the inputs, unless any rank has a bad sample or must stop. It is a collective."""
    runtime, failure = loaders.runtime, inputs if isinstance(inputs, BadSample) else None
    heartbeat()
    has_failed, signal = runtime.ranks.all_reduce_max(
        [failure is not None, loaders.stop.overdue_signal()]
    )
    if has_failed:
        runtime.ranks.raise_first(failure)
    if signal:
        loaders.stop.signal = signal
        raise ValidationInterrupted
    return inputs
