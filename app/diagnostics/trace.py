"""Records the batches, losses, gradients and weights of a run, to find where two runs differ."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from app.core.checkpoint import weights
from app.core.distributed.base import Runtime
from app.core.fingerprints import changed, digest
from app.core.loading.batches import MicroBatch
from app.runs.logs import training_losses
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observer
from app.safeguards.inventory import Fingerprints, Kind
from app.training.model.wrapped import WrappedModel

_SAMPLED_PER_TENSOR = 1024


@dataclass(frozen=True)
class Mark:
    """The fingerprint of a batch, a loss, a gradient or the weights at one step."""

    digest: str
    # A sample of the values, for comparisons that allow for rounding.
    values: NDArray[np.float64] | None = None
    # The number of micro-batches, for a value that depends on how the batch is cut.
    cut: int | None = None

    def matches(self, other: "Mark", tolerance: float) -> bool:
        """Return whether the marks are identical, or their values within a relative tolerance."""
        if self.digest == other.digest:
            return True
        if not tolerance:
            return False
        if self.values is None or other.values is None or self.values.shape != other.values.shape:
            return False
        finite = np.isfinite(self.values).all(), np.isfinite(other.values).all()
        if not all(finite):
            return not any(finite)  # they match if loss scaling skips the step in both runs
        distance = np.linalg.norm(self.values - other.values)
        return bool(distance <= tolerance * np.linalg.norm(self.values))


# Maps (step, what), such as (3, "loss"), to its mark, in the order in which things happened.
Trace = dict[tuple[int, str], Mark]


def first_difference(a: Trace, b: Trace, tolerance: float = 0) -> tuple[int, str] | None:
    """Return the first (step, what) that both traces have and disagree on, or None."""
    # Adam turns the rounding of a gradient near 0 into a whole update, so weights can be compared
    # only bit for bit.
    for key in a:
        is_comparable = key in b and not (tolerance and key[1] == "weights")
        if is_comparable and not a[key].matches(b[key], tolerance):
            return key
    return None


@dataclass
class Record:
    """The trace of a short run, and what else mode=verify needs to know about that run."""

    trace: Trace = field(default_factory=dict)
    details: dict[str, Mark] = field(default_factory=dict)  # of one step, for `diff --explain`
    written: list[str] = field(default_factory=list)  # parameters that a forward pass changes
    # Faults that every run shares, so that no comparison shows them, as (step, what, cause).
    faults: list[tuple[int, str, str]] = field(default_factory=list)
    lost_by_a_stop: list[tuple[int, str, str]] = field(default_factory=list)  # in the same form
    execution: dict[str, Any] = field(default_factory=dict)
    follows_validation: bool = False  # whether validation affects training, as in ReduceLROnPlateau


class Tracer(Observer):
    """Fills in a `Record` while it observes a training run."""

    reads_step_values = True

    def __init__(self, module: nn.Module, runtime: Runtime, record: Record) -> None:
        self.record, self.trace = record, record.trace
        self._module, self._runtime = module, runtime
        # Only the inputs of a step's first gradient are recorded, since later ones see the same.
        self._batch_digests: list[str] = []
        self._gradient_digests: list[str] = []
        self._gradient_samples: list[Tensor] = []

    def on_start(self, step: int) -> None:
        if step == 0:
            self.trace[0, "initial weights"] = self._weights()

    def before_forward(self, micro_batch: MicroBatch, inputs: Any) -> None:
        if not micro_batch.is_padding and not self._gradient_digests:
            self._batch_digests.append(digest(inputs))

    def before_update(self) -> None:
        digests, samples = self._gradient_digests, self._gradient_samples
        for parameter in self._module.parameters():
            if parameter.grad is not None:
                flat = self._runtime.full_tensor(parameter.grad).to_dense().flatten()
                digests.append(digest(flat))
                stride = math.ceil(len(flat) / _SAMPLED_PER_TENSOR)
                samples.append(flat[::stride].real.double().cpu())

    def on_step(self, metrics: StepMetrics) -> None:
        step, losses = metrics.step, list(training_losses(metrics.means()).values())
        of_ranks = self._runtime.ranks.all_gather(self._batch_digests)
        if self._runtime.interleaves_micro_batches:
            of_ranks = [list(filter(None, each)) for each in itertools.zip_longest(*of_ranks)]
        in_batch_order = list(itertools.chain.from_iterable(of_ranks))
        self.trace[step, "batch"] = Mark(digest(in_batch_order))
        self.trace[step, "loss"] = Mark(repr(losses), np.array(losses))
        self.trace[step, "gradient"] = Mark(
            digest(self._gradient_digests),
            torch.cat([torch.zeros(1), *self._gradient_samples]).numpy(),
        )
        self.trace[step, "weights"] = self._weights()
        self._batch_digests, self._gradient_digests, self._gradient_samples = [], [], []

    def _weights(self) -> Mark:
        return Mark(weights.sha256(weights.gather(self._module, self._runtime)))


class TaskTracer(Tracer):
    """Traces the built-in loop, and also looks for faults of its model and its task."""

    def __init__(self, model: WrappedModel) -> None:
        super().__init__(model.module, model.runtime, Record())
        self._model = model
        self._parameters_before_passes: Fingerprints = {}

    def before_forward(self, micro_batch: MicroBatch, inputs: Any) -> None:
        if not self._parameters_before_passes:
            self._parameters_before_passes = self._model.inventory.fingerprints(Kind.PARAMETER)
        super().before_forward(micro_batch, inputs)

    def after_last_backward(self) -> None:
        after = self._model.inventory.fingerprints(Kind.PARAMETER)
        self.record.written += [
            entry.path for entry in changed(self._parameters_before_passes, after)
        ]
        self._parameters_before_passes = {}

    def on_step(self, metrics: StepMetrics) -> None:
        super().on_step(metrics)
        self.record.faults += [(metrics.step, *fault) for fault in self._faults()]

    def _faults(self) -> Iterator[tuple[str, str]]:
        """Yield (what, cause) for each fault that the model shows after a step."""
        for name, parameter in self._module.named_parameters():
            if parameter.grad is not None:  # the optimizers have cleared their own by now
                yield "gradient", f"{name} gets a gradient, but no optimizer has it"
            if not self._runtime.to_local(parameter).isfinite().all():
                yield "weights", f"{name} is not finite"
        task_module = self._model.module
        for name, module in self._module.named_modules():
            is_kept = module in task_module.kept_in_eval_mode and not task_module.has_hooks
            if module.training and is_kept:
                yield "mode", f"{name} is frozen and was built in eval mode, but is in train mode"
