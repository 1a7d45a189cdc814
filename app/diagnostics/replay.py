"""Watching one step of a run that is made again: its samples, its loss and its gradients."""

import sys
from dataclasses import dataclass, field, replace

import torch

from app.errors import Refusal, describe
from app.loading.bad_samples import BadSample
from app.loading.batches import MicroBatch, Samples
from app.loading.data_loaders import DataLoaders
from app.monitoring.metrics import StepMetrics, prefix_of, weighted_means
from app.monitoring.observer import Observer
from app.runtime.seeding import derive
from app.runtime.sparse import dense_values
from app.training.model import WrappedModel
from app.training.progress import progress_at


@dataclass
class Findings:
    indices: list[int] = field(default_factory=list)
    sample_losses: list[float | None] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    grad_norms: dict[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    error: str | None = None  # that the step itself raised


class StepIsOver(Exception):
    """Leaves the loop, before it would judge, score or save what the step has made."""


class Examiner(Observer):
    def __init__(self, step: int, model: WrappedModel, loaders: DataLoaders, anomaly: bool) -> None:
        self.findings = Findings()
        self._step, self._model, self._loaders, self._anomaly = step, model, loaders, anomaly
        self._is_next = self._is_under_way = False
        self._breakpoint = sys.breakpointhook

    def on_start(self, step: int) -> None:
        sys.breakpointhook = lambda *_, **__: None  # until the step that was asked for
        self._is_next = step + 1 == self._step

    def on_phase(self, name: str) -> None:
        if name == "data" and self._is_next:
            self._is_next = False
            self._score_each_sample(next(self._loaders.epochs.rest_of_epoch(self._step - 1))[:])
            self._is_under_way, sys.breakpointhook = True, self._breakpoint
            # Not before, since it would stop at an earlier step that the run has skipped.
            torch.set_anomaly_enabled(self._anomaly)

    def before_update(self) -> None:
        runtime = self._model.runtime
        for name, parameter in self._model.parameters.items() if self._is_under_way else ():
            if parameter.grad is not None:
                gradient = runtime.full_tensor(dense_values(parameter.grad))
                norm = float(gradient.abs().double().norm()) / runtime.precision.scaler.get_scale()
                # A closure computes the gradient again, at other weights.
                self.findings.grad_norms.setdefault(name.removeprefix("model."), norm)

    def on_step(self, metrics: StepMetrics) -> None:
        self._is_next = metrics.step + 1 == self._step
        if metrics.step == self._step:
            runtime = self._model.runtime
            runtime.synchronize()
            for update in metrics.updates:
                means = weighted_means(update.passes, runtime.ranks, prefix_of(update.name))
                self.findings.metrics |= means
            raise StepIsOver

    def note_error(self, error: Exception) -> bool:
        """Whether it is the step's own, and so a finding."""
        if self._is_under_way:
            self.findings.error = describe(error)
        return self._is_under_way

    def close(self) -> None:
        sys.breakpointhook = self._breakpoint

    def _score_each_sample(self, samples: Samples) -> None:
        findings, model = self.findings, self._model
        findings.indices = samples.indices.tolist()
        findings.sample_losses = [None] * len(samples)
        if model.batch_loss:
            findings.notices.append("the loss is one of the whole batch, so no sample has its own")
            return
        model.module.progress = progress_at(self._step - 1, self._loaders)
        seed = derive(self._loaders.config.seed, "replay")
        try:
            with model.eval_mode(averaged=False):
                for number in range(len(samples)):
                    alone = MicroBatch(samples[number : number + 1], 0, seed, is_filler=False)
                    findings.sample_losses[number] = self._loss_of(alone)
                    model.runtime.heartbeat()
        except Refusal:
            raise
        except Exception as error:
            reason = describe(error).splitlines()[-1]
            findings.notices.append(f"the task cannot score a sample alone: {reason}")

    def _loss_of(self, alone: MicroBatch) -> float | None:
        inputs = self._loaders.by_split["train"].read_now(alone)
        if isinstance(inputs, BadSample):
            return None  # the step itself names it
        self._model.buffers.undo_step()
        # As a filler, of which a task that collects metrics keeps nothing.
        output, _ = self._model.forward(replace(alone, is_filler=True), inputs)
        return None if output.weight == 0 else float(output.loss)
