"""Choosing the faster ways to read each split, none of which changes a sample."""

import itertools
import math
from collections.abc import Iterator, Mapping

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.loading.batches import micro_batch_indices, part_start
from app.core.loading.forking import try_in_fork
from app.core.loading.order.shards import streams_within
from app.core.loading.readers.cache import Arena, SampleCache
from app.core.loading.readers.reader import Reader
from app.core.optional_methods import optional_method
from app.training.data.splits import Splits

# Some workers read on into a stream's next window while others are still in the last one.
_WINDOW_OVERLAP = 1.5
_SHARDS_WHEN_READ_IN_ORDER = 4


def try_getitems(readers: Mapping[str, Reader]) -> Iterator[str]:
    """Turn on each dataset's `__getitems__` if a trial passes, and yield a notice if any fails."""
    unused = []
    for reader in readers.values():
        if reader.reads_samples and reader.samples.has_getitems():
            failed = "it failed when it was tried in a separate process"
            obstacle = try_in_fork(reader.samples.obstacle_to_getitems, fallback=failed)
            reader.samples.uses_getitems = not obstacle
            if obstacle:
                unused.append(f"data.{reader.split}'s __getitems__ is not used, since {obstacle}")
    yield from unused[:1]


def cache_samples(splits: Splits, config: Config, ranks: Ranks) -> Iterator[str]:
    """Set up `dataloader.cache`, and yield a notice for what it leaves out. It is a collective."""
    if not config.dataloader.cache:
        return
    if config.mode in ("tune", "profile"):
        yield f"mode={config.mode} ignores dataloader.cache, since it times a first epoch"
    if config.mode not in ("train", "verify"):
        return
    if splits.epoch_setter:
        # It may change `val` too, through a dataset or a transform that the two share.
        yield "dataloader.cache is not used, since data.train's set_epoch may change any sample"
        return
    readers = splits.readers
    # `train` comes last, since the arena's table may have no room for all of its samples. `test` is
    # left out, since it is read only once.
    keys = [k for k in reversed(list(readers)) if k.partition("/")[0] in ("train", "val")]
    if whole := [f"data.{readers[k].split}" for k in keys[::-1] if not readers[k].reads_samples]:
        yield f"dataloader.cache leaves out what is not read sample by sample: {', '.join(whole)}"
    sizes = {key: len(readers[key].dataset) for key in keys if readers[key].reads_samples}
    arena = Arena(sizes, config.dataloader.cache_gigabytes, ranks)
    first_keys = itertools.accumulate(sizes.values(), initial=0)
    for number, (key, first_key) in enumerate(zip(sizes, first_keys, strict=False)):
        readers[key].cache = SampleCache(readers[key].samples, arena, number, first_key)


def cache_notices(readers: Mapping[str, Reader]) -> Iterator[str]:
    for reader in readers.values():
        if reader.cache and (reason := reader.cache.why_caching_stopped()):
            yield f"dataloader.cache stores no more samples of data.{reader.split}, since {reason}"


def keep_shards_open(readers: Mapping[str, Reader], config: Config, runtime: Runtime) -> None:
    """Call `keep_open(count)` on each dataset that has that method and is not read at random."""
    settings, train = config.dataloader, readers["train"].dataset
    counts = [
        (reader.dataset, _SHARDS_WHEN_READ_IN_ORDER)
        for reader in readers.values()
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
