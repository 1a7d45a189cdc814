"""Weighted means of metrics over the passes of all ranks, with the same bits on any layout."""

import itertools
import zlib
from typing import Any, NamedTuple

import numpy as np

from app.core.distributed.ranks import Ranks


class PassMetrics(NamedTuple):
    """Of one forward pass. A pass of weight 0 has none."""

    weight: float
    scalars: dict[str, Any]  # floats, or tensors on their way from a GPU to the host
    micro_batch_index: int = (
        0  # in its batch. Passes of the same micro_batch_index count in the order of the ranks
    )

    def as_floats(self) -> "PassMetrics":
        """Return the same metrics without tensors, once these have reached the host."""
        return self._replace(scalars={name: float(value) for name, value in self.scalars.items()})


def weighted_means(passes: list[PassMetrics], ranks: Ranks, split: str) -> dict[str, float]:
    """Every rank must ask, once its values have reached the host."""
    names = list(dict.fromkeys(name for each in passes for name in each.scalars))
    if not ranks.agree([zlib.crc32(repr(names).encode())]):
        names = list(dict.fromkeys(itertools.chain(*ranks.all_gather(names))))
    # A slot for each pass of each rank, so that the ranks do not round the sums.
    (most,) = ranks.all_reduce_max([len(passes)])
    slots = np.zeros((ranks.size, most, 1 + 2 * len(names)))
    for slot, (weight, scalars, micro_batch_index) in zip(slots[ranks.rank], passes, strict=False):
        terms = [(weight * float(scalars[n]), weight) if n in scalars else (0, 0) for n in names]
        slot[:] = [micro_batch_index, *itertools.chain(*terms)]
    if not names:
        return {}
    rows = ranks.all_reduce_sum_async(slots)().reshape(-1, slots.shape[2])
    # In the order of the places, so the layout leaves no mark.
    sums = list(map(sum, rows[rows[:, 0].argsort(kind="stable"), 1:].T.tolist()))
    return {_full_name(split, n): sums[2 * k] / sums[2 * k + 1] for k, n in enumerate(names)}


def _full_name(split: str, name: str) -> str:
    """A task opts out of the split's prefix by a leading slash."""
    return name[1:] if str(name).startswith("/") else f"{split}/{name}"
