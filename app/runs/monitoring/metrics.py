"""Holds a step's metrics, and averages them over all passes and ranks on demand.

A step whose metrics nobody reads does not wait for the GPU.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.means import PassMetrics, weighted_means
from app.errors import Failure

NON_FINITE_ADVICE = (
    "Try a lower learning rate or gradient clipping, or find the source with debug=anomaly. If all "
    "the labels of a micro-batch can be ignored ones, as with ignore_index, also give the number "
    "of labels that count as `weight`."
)


@dataclass
class UpdateMetrics:
    """This rank's metrics from the forward and backward passes of one update."""

    name: str | None  # the update's name in `train.updates`; None without that key
    every: int  # the update is made once in this many steps
    passes: list[PassMetrics] = field(default_factory=list)
    grad_norm: Tensor | None = None  # before clipping; None if no sample of the batch counts

    def losses(self) -> list[float]:
        """Return the loss of each of this rank's passes that has one."""
        return [float(each.scalars["loss"]) for each in self.passes if "loss" in each.scalars]

    def loss(self, ranks: Ranks) -> Tensor:
        """Return the mean loss over the global batch. This is collective.

        The values of the passes must have reached the CPU before it is called.
        """
        mean = weighted_means(self.passes, ranks, "train")["train/loss"]
        return torch.tensor(mean, dtype=torch.float64)


@dataclass
class StepMetrics:
    """This rank's metrics of one step."""

    step: int  # the number of steps done, including this one
    samples: int  # in the global batch
    lrs: dict[str | None, float | None]  # by the optimizer's name
    updates: list[UpdateMetrics]
    hook_metrics: dict[str, float]  # the metrics that the task's hooks returned after the step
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
        """Return the means over the global batch, and the hooks' metrics. This is collective."""
        if self._means is None:
            self.wait_for_values()
            self._means = {}
            for update in self.updates:
                self._means |= weighted_means(
                    update.passes, self.runtime.ranks, prefix_of(update.name)
                )
        return self._means | self.hook_metrics

    def logged(self) -> dict[str, float]:
        """Return the means, learning rates and gradient norms to log. This is collective."""
        means = self.means()
        own: dict[str, Any] = {f"{prefix_of(name)}/lr": lr for name, lr in self.lrs.items()}
        for update in self.updates:
            key = f"{prefix_of(update.name)}/grad_norm"
            own[key] = means.get(key, update.grad_norm)  # a task's metric of this name wins
        return means | {name: float(value) for name, value in own.items() if value is not None}


def prefix_of(name: str | None) -> str:
    """Return the prefix under which a named update or optimizer is logged."""
    return "train" if name is None else f"train/{name}"


def require_finite(loss: float, what: str, step: int) -> None:
    if not math.isfinite(loss):
        raise Failure(f"error: the {what} is {loss} at step {step}. {NON_FINITE_ADVICE}")
