"""Which shards a rank has open at a time, as told to the dataset and to the user."""

import math
from collections.abc import Iterator

from app.config.optional_methods import optional_method
from app.config.schema import Config, Loading
from app.loading.batches import part_start, places_of
from app.loading.shard_order import streams_within
from app.loading.splits import Splits
from app.runtime.plain import Runtime

# Workers read on into a stream's next window while others are still in the last.
_ROOM_TO_SPARE = 1.5
_IN_ORDER = 4


def keep_shards_open(splits: Splits, config: Config, runtime: Runtime) -> None:
    """Call each dataset's `keep_open(shards)`, unless it is read at random."""
    settings, train = config.dataloader, splits.readers["train"].dataset
    counts = [(r.dataset, _IN_ORDER) for r in splits.readers.values() if r.dataset is not train]
    if settings.shuffle == "none":
        counts.append((train, _IN_ORDER))
    elif settings.shuffle == "shards":
        in_windows = _own_streams(config, runtime) * settings.shuffle_window
        counts.append((train, math.ceil(_ROOM_TO_SPARE * in_windows) + 1))
    for dataset, count in counts:
        if keep_open := optional_method(dataset, "keep_open"):
            keep_open(count)


def _own_streams(config: Config, runtime: Runtime) -> int:
    ranks, size = runtime.ranks, config.dataloader.batch_size
    count, streams = config.micro_batches(ranks.size), set[int]()
    for place in places_of(ranks.rank, ranks.size, count, runtime.is_exactly_sharded) or [0]:
        begin, end = part_start(place, count, size), part_start(place + 1, count, size)
        streams.update(streams_within(begin, end, config.dataloader.streams, size))
    return len(streams)


def shard_notices(splits: Splits, config: Config, ranks: int) -> Iterator[str]:
    settings, usual = config.dataloader, Loading()
    if not config.trains():
        return
    if settings.shuffle == "shards":
        # Under exact FSDP, the ranks take the micro-batches in turn.
        in_turn = config.exact and config.strategy.name == "fsdp" and ranks > 1
        count = config.micro_batches(ranks) if in_turn else ranks
        what = "micro-batches" if in_turn else "ranks"
        if settings.streams % count:
            yield (
                f"dataloader.streams={settings.streams} is no multiple of the {count} {what}, so "
                "several ranks read the same shards. Changing it changes the order of the samples"
            )
        return
    for key in ("streams", "shuffle_window"):
        if getattr(settings, key) != getattr(usual, key):
            yield f"dataloader.{key} has no effect without dataloader.shuffle=shards"
    sizes = getattr(splits.readers["train"].dataset, "shard_sizes", None)
    is_random = settings.shuffle == "samples" and not splits.is_iterable
    if is_random and isinstance(sizes, list) and len(sizes) > usual.streams * usual.shuffle_window:
        yield (
            f"data.train has {len(sizes):,} shards, which this run reads at random; unless they "
            "fit into memory, dataloader.shuffle=shards is much faster"
        )
