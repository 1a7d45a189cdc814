"""Choosing the faster ways to read each split, none of which changes a sample."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial

import torch

from app.config.schema import Config
from app.core.distributed.ranks import Ranks
from app.core.loading.forking import call_in_fork, drop_inherited_sockets
from app.core.loading.readers.cache import Arena, SampleCache
from app.core.loading.readers.reader import Reader
from app.errors import Failure, Refusal

_MOST_IDLE_SECONDS = 60


def try_getitems(readers: Mapping[str, Reader]) -> Iterator[str]:
    """Turn on each dataset's `__getitems__` if a trial passes, and yield a notice if it fails."""
    for reader in readers.values():
        if reader.reads_samples() and reader.samples.has_getitems():
            try:
                obstacle = call_in_fork(partial(_obstacle, reader), _MOST_IDLE_SECONDS)
            # `multiprocessing` raises AssertionError if a pool's daemon process starts a child.
            except (Failure, Refusal, OSError, AssertionError):
                obstacle = "a trial of it in another process has failed"
            reader.samples.uses_getitems = not obstacle
            if obstacle:
                yield f"data.{reader.split}'s __getitems__ is not used, since {obstacle}"


def _obstacle(reader: Reader) -> str | None:
    drop_inherited_sockets()
    torch.set_num_threads(1)
    return reader.samples.obstacle_to_getitems()


def cache_samples(readers: Mapping[str, Reader], config: Config, ranks: Ranks) -> Iterator[str]:
    """Set up `dataloader.cache`, and yield a notice for what it leaves out. It is a collective."""
    if not config.dataloader.cache:
        return
    if config.mode in ("tune", "profile"):
        yield f"mode={config.mode} times a first epoch, and so leaves out dataloader.cache"
    if config.mode not in ("train", "verify"):
        return
    for reader in readers.values():
        if not reader.reads_samples():
            yield (
                f"dataloader.cache leaves out data.{reader.split}, which is not read sample by "
                "sample"
            )
    # `train` comes last, since the arena's table may have no room for all of its samples. `test` is
    # left out, since it is read only once.
    keys = [k for k in reversed(list(readers)) if k.partition("/")[0] in ("train", "val")]
    sizes = {key: len(readers[key].dataset) for key in keys if readers[key].reads_samples()}
    arena = Arena(sizes, config.dataloader.cache_gigabytes, ranks)
    first_keys = itertools.accumulate(sizes.values(), initial=0)
    for number, (key, first_key) in enumerate(zip(sizes, first_keys, strict=False)):
        readers[key].cache = SampleCache(readers[key].samples, arena, number, first_key)


def cache_notices(readers: Mapping[str, Reader]) -> Iterator[str]:
    for reader in readers.values():
        if reader.cache and (reason := reader.cache.why_caching_stopped()):
            yield f"dataloader.cache keeps no more samples of data.{reader.split}, as {reason}"
