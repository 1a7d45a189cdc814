"""Fingerprinting the data, by a few samples at fixed positions and by the files that it reads."""

import os
from functools import partial
from typing import Any

import numpy as np

from app.config.schema import Config, leaves
from app.core.fingerprints import digest
from app.core.loading.bad_samples import BadSample
from app.core.loading.batches import MicroBatch, with_sample_seeds
from app.core.loading.forking import try_in_fork
from app.core.loading.readers.iterable import IterableReader
from app.core.notices import Notices
from app.core.optional_methods import shard_files_of
from app.runs.provenance.data_files import (
    fingerprints_of,
    noting_opened_files,
    shard_fingerprints_of,
)
from app.runs.provenance.origin import NOT_READ, DataOrigin
from app.training.data.splits import Splits

_SAMPLES = 4


def probe(splits: Splits, config: Config, notices: Notices) -> DataOrigin:
    """Return the data's fingerprint, by which a later run can tell whether the data has changed.

    The samples are read in another process, since a read may change a dataset, and so the run.
    """
    keys = [key for key in splits.readers if not key.startswith("predict")]
    opened: dict[str, bool]
    samples, opened = try_in_fork(
        partial(_digest_samples, splits, keys), fallback=(dict.fromkeys(keys, NOT_READ), {})
    )
    if unread := [key for key in keys if samples[key] == NOT_READ]:
        notices.add(
            f"a separate process cannot read data.{unread[0]} to fingerprint its samples, so "
            "samerun will notice only changes to its size or its files"
        )
    named = [os.path.expanduser(v) for v in leaves(config.data) if isinstance(v, str)]  # noqa: PTH111
    paths = dict.fromkeys(map(os.path.abspath, named), True) | opened | splits.opened_files
    shards, times = shard_fingerprints_of(
        os.path.abspath(path)  # noqa: PTH100
        for key in keys
        for path in shard_files_of(splits.readers[key].dataset)
    )
    files = fingerprints_of(
        p for p, is_only_read in paths.items() if is_only_read and p not in shards
    )
    return DataOrigin(splits.sizes, samples, files, splits.follows_seed, shards, times)


def _digest_samples(splits: Splits, keys: list[str]) -> tuple[dict[str, str], dict[str, bool]]:
    """Return a digest of a few samples of each set, and the files that reading them has opened."""

    def batch_of(key: str) -> Any:
        reader = splits.readers[key]
        if isinstance(reader, IterableReader):
            samples = reader.first_samples(_SAMPLES)
        else:
            spread = np.linspace(0, len(reader.dataset) - 1, _SAMPLES)
            samples = with_sample_seeds(np.unique(spread.astype(np.int64)), 0)
        return reader[MicroBatch(samples, 0, 0, is_padding=False)]

    def digest_of(key: str) -> str:
        if isinstance(batch := batch_of(key), BadSample):
            return NOT_READ
        first = digest(batch)
        return first if first == digest(batch_of(key)) else "other samples at each read"

    with noting_opened_files() as opened:
        return {key: digest_of(key) for key in keys}, opened
