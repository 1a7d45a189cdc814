"""What a run tells its user, at its start, about how the data is read."""

from collections.abc import Iterator

from app.loading.data_loaders import DataLoaders
from app.loading.iterables import IterableReader
from app.loading.shard_use import shard_notices
from app.runtime.plain import Runtime


def reading_notices(loaders: DataLoaders, runtime: Runtime) -> Iterator[str]:
    config, ranks, splits = loaders.config, runtime.ranks.size, loaders.splits
    yield from splits.notices
    yield from shard_notices(splits, config, ranks)
    for key, reader in splits.readers.items():
        if isinstance(reader, IterableReader) and (ranks > 1 or config.dataloader.workers):
            yield f"data.{key} is iterable, so each rank reads all of it itself, with no worker"
    if runtime.device.type != "cpu" and config.dataloader.workers and splits.willing_to_move():
        yield "workers cannot read from a GPU, so the data stays on the host"
    if config.debug.eval_batches and not config.debug.overfit:
        most = config.debug.eval_batches * config.dataloader.batch_size
        if splits.largest_scored() > most:
            yield f"debug.eval_batches scores only the first {most} samples of a split"
    if splits.sampled_epochs:
        yield (
            f"data.batch_sampler makes the batches, of up to {loaders.epochs.batch_size} samples "
            "in the first epoch; dataloader.batch_size does not size them"
        )
    if (count := loaders.as_it_runs().micro_batches(ranks)) < ranks:
        yield f"a batch has {count} micro-batches, so {ranks - count} of {ranks} ranks add nothing"
