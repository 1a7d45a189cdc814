"""The notices that tell the user how a run will read its data."""

from collections.abc import Iterator

from app.config.schema import Config, Loading
from app.core.distributed.base import Runtime
from app.core.loading.readers.iterable import IterableReader
from app.training.data.data_loaders import DataLoaders
from app.training.data.splits import Splits


def shard_notices(splits: Splits, config: Config, runtime: Runtime) -> Iterator[str]:
    """Yield notices about shard settings that have no effect or make reading slow."""
    settings, defaults = config.dataloader, Loading()
    if not config.trains():
        return
    if settings.shuffle == "shards":
        ranks = runtime.ranks.size
        interleaved = runtime.interleaves_micro_batches and ranks > 1
        count = config.micro_batches(ranks) if interleaved else ranks
        what = "micro-batches" if interleaved else "ranks"
        if settings.streams % count:
            yield (
                f"dataloader.streams={settings.streams} is not a multiple of the {count} {what}, "
                "so several ranks read the same shards. A multiple would avoid that, but it "
                "changes the order of the samples"
            )
        return
    for key in ("streams", "shuffle_window"):
        if getattr(settings, key) != getattr(defaults, key):
            yield f"dataloader.{key} has no effect without dataloader.shuffle=shards"
    sizes = getattr(splits.readers["train"].dataset, "shard_sizes", None)
    is_random = settings.shuffle == "samples" and not splits.is_iterable
    if (
        is_random
        and isinstance(sizes, list)
        and len(sizes) > defaults.streams * defaults.shuffle_window
    ):
        yield (
            f"data.train has {len(sizes):,} shards, which this run reads at random; unless they "
            "fit into memory, dataloader.shuffle=shards is much faster"
        )


def reading_notices(loaders: DataLoaders, runtime: Runtime) -> Iterator[str]:
    config, ranks, splits = loaders.config, runtime.ranks.size, loaders.splits
    yield from splits.notices
    yield from shard_notices(splits, config, runtime)
    streams = [each.split for each in splits.readers.values() if isinstance(each, IterableReader)]
    if streams and (ranks > 1 or config.dataloader.workers):
        yield (
            f"data.{streams[0]} is an IterableDataset, so each rank reads all of it, without "
            "workers"
        )
    if runtime.device.type != "cpu" and config.dataloader.workers and splits.on_device_readers():
        yield "workers cannot read from a GPU, so the data stays on the host"
    if config.debug.eval_batches and not config.debug.overfit:
        most = config.debug.eval_batches * config.dataloader.batch_size
        if splits.largest_scored() > most:
            yield f"debug.eval_batches scores only the first {most} samples of a split"
    if splits.batch_sampler_epochs and config.dataloader.batch_size != Loading().batch_size:
        yield (
            f"data.batch_sampler makes the batches, of up to {loaders.epochs.batch_size} samples "
            "in the first epoch, so dataloader.batch_size does not apply to training"
        )
    if (count := loaders.effective_config().micro_batches(ranks)) < ranks:
        yield (
            f"a batch has fewer micro-batches ({count}) than there are ranks ({ranks}), so some "
            "ranks contribute nothing; use fewer devices"
        )
