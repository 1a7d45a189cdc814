"""Weighted means over all passes and ranks, read without making a step wait for the device."""

import itertools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from app.errors import Failure
from app.runtime.plain import Runtime
from app.runtime.ranks import Ranks

ADVICE = "Try a lower optimizer.lr or train.clip_norm, or find its source with debug=anomaly."


class PassMetrics(NamedTuple):
    """Of one forward pass. A pass of weight 0 has none."""

    weight: float
    scalars: dict[str, Any]  # floats, or tensors on their way from a GPU to the host
    place: int = 0  # in its batch. Passes of the same place count in the order of the ranks

    def as_floats(self) -> "PassMetrics":
        """Return the same metrics without tensors, once these have reached the host."""
        return self._replace(scalars={name: float(value) for name, value in self.scalars.items()})


@dataclass
class UpdateMetrics:
    """This rank's metrics of one gradient."""

    name: str | None  # with `train.updates`
    every: int  # steps
    passes: list[PassMetrics]
    grad_norm: Tensor | None = None  # before clipping; None if no sample of the batch counts

    def losses(self) -> list[float]:
        return [float(each.scalars["loss"]) for each in self.passes if "loss" in each.scalars]

    def loss(self, ranks: Ranks) -> Tensor:
        """Over the global batch. Every rank must ask, once its values have reached the host."""
        mean = weighted_means(self.passes, ranks, "train")["train/loss"]
        return torch.tensor(mean, dtype=torch.float64)


@dataclass
class StepMetrics:
    """This rank's metrics of one step."""

    step: int  # counts this one
    samples: int
    lrs: dict[str | None, float | None]  # by the optimizer's name
    updates: list[UpdateMetrics]
    of_hooks: dict[str, float]
    ends_epoch: bool
    runtime: Runtime
    judge: Callable[["StepMetrics"], None] | None  # raises if the run must not go on

    def __post_init__(self) -> None:
        self._means: dict[str, float] | None = None
        self._copied = None
        if self.runtime.device.type == "cuda":
            for update in self.updates:
                if update.grad_norm is not None:
                    update.grad_norm = update.grad_norm.to("cpu", non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def check(self) -> None:
        """Wait until the values are on the host, and have them judged. Every rank must ask."""
        if self._copied:
            self._copied.synchronize()
        judge, self.judge = self.judge, None
        if judge:
            judge(self)

    def means(self) -> dict[str, float]:
        """Over the global batch. Every rank must ask."""
        if self._means is None:
            self.check()
            self._means = {}
            for update in self.updates:
                self._means |= weighted_means(
                    update.passes, self.runtime.ranks, prefix_of(update.name)
                )
        return self._means | self.of_hooks

    def logged(self) -> dict[str, float]:
        means = self.means()
        own: dict[str, Any] = {f"{prefix_of(name)}/lr": lr for name, lr in self.lrs.items()}
        for update in self.updates:
            key = f"{prefix_of(update.name)}/grad_norm"
            own[key] = means.get(key, update.grad_norm)  # a task's own metric comes first
        return means | {name: float(value) for name, value in own.items() if value is not None}


def prefix_of(name: str | None) -> str:
    return "train" if name is None else f"train/{name}"


def weighted_means(passes: list[PassMetrics], ranks: Ranks, split: str) -> dict[str, float]:
    """Every rank must ask, once its values have reached the host."""
    names = list(dict.fromkeys(name for each in passes for name in each.scalars))
    if not ranks.agree([zlib.crc32(repr(names).encode())]):
        names = list(dict.fromkeys(itertools.chain(*ranks.all_gather(names))))
    # A slot for each pass of each rank, so that the ranks do not round the sums.
    (most,) = ranks.all_reduce_max([len(passes)])
    slots = np.zeros((ranks.size, most, 1 + 2 * len(names)))
    for slot, (weight, scalars, place) in zip(slots[ranks.rank], passes, strict=False):
        terms = [(weight * float(scalars[n]), weight) if n in scalars else (0, 0) for n in names]
        slot[:] = [place, *itertools.chain(*terms)]
    if not names:
        return {}
    rows = ranks.all_reduce_sum_async(slots)().reshape(-1, slots.shape[2])
    # In the order of the places, so the layout leaves no mark.
    sums = list(map(sum, rows[rows[:, 0].argsort(kind="stable"), 1:].T.tolist()))
    return {_full_name(split, n): sums[2 * k] / sums[2 * k + 1] for k, n in enumerate(names)}


def _full_name(split: str, name: str) -> str:
    """A task opts out of the split's prefix by a leading slash."""
    return name[1:] if str(name).startswith("/") else f"{split}/{name}"


def require_finite(loss: float, what: str, step: int) -> None:
    if not math.isfinite(loss):
        raise Failure(f"error: the {what} is {loss} at step {step}. {ADVICE}")
