"""Weighted means of metrics over the passes of all ranks, with the same bits on any layout."""

import itertools
import zlib
from typing import Any, NamedTuple

import numpy as np

from app.core.distributed.ranks import Ranks


class PassMetrics(NamedTuple):
    """The scalar metrics of one forward pass. A pass of weight 0 is not recorded."""

    weight: float
    scalars: dict[str, Any]  # floats, or tensors on their way from a GPU to the host
    # The index within the global batch. Passes with the same index are added in rank order.
    micro_batch_index: int = 0

    def as_floats(self) -> "PassMetrics":
        """Return the same metrics without tensors, once these have reached the host."""
        return self._replace(scalars={name: float(value) for name, value in self.scalars.items()})


def weighted_means(passes: list[PassMetrics], ranks: Ranks, split: str) -> dict[str, float]:
    """Return each metric's weighted mean over the passes of all ranks. It is a collective.

    Call it only once the values have reached the host. The names get `split` as a prefix.
    """
    names = list(dict.fromkeys(name for each in passes for name in each.scalars))
    if not ranks.agree([zlib.crc32(repr(names).encode())]):
        names = list(dict.fromkeys(itertools.chain(*ranks.all_gather(names))))
    # Each pass of each rank has a slot of its own, so the all-reduce adds only zeros and does not
    # round. A slot holds the pass's index, and then (weight * value, weight) for each name.
    (most_passes,) = ranks.all_reduce_max([len(passes)])
    slots = np.zeros((ranks.size, most_passes, 1 + 2 * len(names)))
    for slot, (weight, scalars, micro_batch_index) in zip(slots[ranks.rank], passes, strict=False):
        terms = [(weight * float(scalars[n]), weight) if n in scalars else (0, 0) for n in names]
        slot[:] = [micro_batch_index, *itertools.chain(*terms)]
    if not names:
        return {}
    rows = ranks.all_reduce_sum_async(slots)().reshape(-1, slots.shape[2])
    # Add in the order of the micro-batches, so that it does not matter which rank ran which.
    sums = list(map(sum, rows[rows[:, 0].argsort(kind="stable"), 1:].T.tolist()))
    return {_full_name(split, n): sums[2 * k] / sums[2 * k + 1] for k, n in enumerate(names)}


def _full_name(split: str, name: str) -> str:
    """Prefix a metric's name with its split, unless the task opts out by a leading slash."""
    return name[1:] if str(name).startswith("/") else f"{split}/{name}"
