"""Telling a sharded dataset how many of its shards this rank reads at a time."""

import math

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.loading.batches import micro_batch_indices, part_start
from app.core.loading.order.shards import streams_within
from app.core.optional_methods import optional_method
from app.training.data.splits import Splits

# Some workers read on into a stream's next window while others are still in the last one.
_WINDOW_OVERLAP = 1.5
_SHARDS_WHEN_READ_IN_ORDER = 4


def keep_shards_open(splits: Splits, config: Config, runtime: Runtime) -> None:
    """Call `keep_open(count)` on each dataset that has that method and is not read at random."""
    settings, train = config.dataloader, splits.readers["train"].dataset
    counts = [
        (reader.dataset, _SHARDS_WHEN_READ_IN_ORDER)
        for reader in splits.readers.values()
        if reader.dataset is not train
    ]
    if settings.shuffle == "none":
        counts.append((train, _SHARDS_WHEN_READ_IN_ORDER))
    elif settings.shuffle == "shards":
        in_windows = _streams_of_this_rank(config, runtime) * settings.shuffle_window
        counts.append((train, math.ceil(_WINDOW_OVERLAP * in_windows) + 1))
    for dataset, count in counts:
        if keep_open := optional_method(dataset, "keep_open"):
            keep_open(count)


def _streams_of_this_rank(config: Config, runtime: Runtime) -> int:
    """Count the streams of shards that this rank's micro-batches draw from."""
    ranks, batch_size = runtime.ranks, config.dataloader.batch_size
    count = config.micro_batches(ranks.size)
    indices = micro_batch_indices(ranks.rank, ranks.size, count, runtime.interleaves_micro_batches)
    streams: set[int] = set()
    # A rank without a micro-batch of its own reads the first one as padding.
    for index in indices or [0]:
        begin, end = part_start(index, count, batch_size), part_start(index + 1, count, batch_size)
        streams.update(streams_within(begin, end, config.dataloader.streams, batch_size))
    return len(streams)
