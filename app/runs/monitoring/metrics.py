"""Weighted means over all passes and ranks, read without making a step wait for the device."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.means import PassMetrics, weighted_means
from app.errors import Failure

ADVICE = "Try a lower optimizer.lr or train.clip_norm, or find its source with debug=anomaly."


@dataclass
class UpdateMetrics:
    """This rank's metrics of one gradient."""

    name: str | None  # with `train.updates`
    every: int  # steps
    passes: list[PassMetrics] = field(default_factory=list)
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

    def __post_init__(self) -> None:
        self._means: dict[str, float] | None = None
        self._copied = None
        if self.runtime.device.type == "cuda":
            for update in self.updates:
                if update.grad_norm is not None:
                    update.grad_norm = update.grad_norm.to("cpu", non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait_for_values(self) -> None:
        """Wait until this step's values have been copied from the GPU."""
        if self._copied:
            self._copied.synchronize()

    def means(self) -> dict[str, float]:
        """Over the global batch. Every rank must ask."""
        if self._means is None:
            self.wait_for_values()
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


def require_finite(loss: float, what: str, step: int) -> None:
    if not math.isfinite(loss):
        raise Failure(f"error: the {what} is {loss} at step {step}. {ADVICE}")
