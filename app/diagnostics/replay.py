"""Examines one replayed step of a run: its samples, its loss and its gradients."""

import sys
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from app.core.gradients.sparse import dense_values
from app.core.loading.bad_samples import BadSample
from app.core.loading.batches import MicroBatch, Samples
from app.core.means import weighted_means
from app.core.seeding import derive
from app.core.system.heartbeat import heartbeat
from app.errors import Refusal, describe
from app.runs.monitoring.metrics import prefix_of
from app.runs.monitoring.observer import Observer
from app.training.loop import Trainer
from app.training.model.wrapped import WrappedModel
from app.training.progress import progress_at


@dataclass
class Findings:
    """What the replay of a step found. `indices` and `sample_losses` have one item per sample."""

    indices: list[int] = field(default_factory=list)
    sample_losses: list[float | None] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    grad_norms: dict[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    error: str | None = None  # describes the exception, if the step itself raised one


class _GradientNorms(Observer):
    """Records the norm of each parameter's gradient in `norms`."""

    def __init__(self, model: WrappedModel, norms: dict[str, float]) -> None:
        self._model, self._norms = model, norms

    def before_update(self) -> None:
        for name, parameter in self._model.inventory.parameters.items():
            if parameter.grad is not None:
                gradient = self._model.runtime.full_tensor(dense_values(parameter.grad))
                norm = float(gradient.abs().double().norm())
                # Keep the first norm. A closure may compute the gradient again at other weights.
                self._norms.setdefault(name.removeprefix("model."), norm)


class Examiner:
    """Drives a trainer to one step, and collects the findings of that step."""

    def __init__(self, trainer: Trainer, step: int, anomaly: bool) -> None:
        self.findings = Findings()
        self._trainer, self._step, self._anomaly = trainer, step, anomaly
        self._model, self._loaders = trainer.model, trainer.loaders

    def examine(self) -> Findings:
        """Train up to the step and run it, without checking, validating or saving afterwards."""
        trainer, runtime = self._trainer, self._model.runtime
        with _breakpoints_ignored():
            if trainer.train(until=self._step - 1):  # a signal stopped it
                raise KeyboardInterrupt
            self._score_each_sample(next(self._loaders.epochs.rest_of_epoch(self._step - 1))[:])
        trainer.observer.add(_GradientNorms(self._model, self.findings.grad_norms))
        # Detect anomalies only from here on, or an earlier step that the run skipped would raise.
        torch.set_anomaly_enabled(self._anomaly)
        try:
            metrics = trainer.take_step()
        except BdbQuit:
            raise KeyboardInterrupt from None
        except Exception as error:
            if runtime.ranks.size > 1:  # the other ranks may not have raised it
                raise
            self.findings.error = describe(error)
            return self.findings
        runtime.synchronize()
        for update in metrics.updates:
            means = weighted_means(update.passes, runtime.ranks, prefix_of(update.name))
            self.findings.metrics |= means
        return self.findings

    def _score_each_sample(self, samples: Samples) -> None:
        """Record the loss of each sample by itself, in eval mode and before the update."""
        findings, model = self.findings, self._model
        findings.indices = samples.indices.tolist()
        findings.sample_losses = [None] * len(samples)
        if model.batch_loss:
            findings.notices.append("the loss covers the whole batch, so no sample has its own")
            return
        model.module.progress = progress_at(self._step - 1, self._loaders)
        seed = derive(self._loaders.config.seed, "replay")
        try:
            with model.eval_mode(averaged=False):
                for number in range(len(samples)):
                    alone = MicroBatch(samples[number : number + 1], 0, seed, is_padding=False)
                    findings.sample_losses[number] = self._loss_of(alone)
                    heartbeat()
        except Refusal:
            raise
        except Exception as error:
            reason = describe(error).splitlines()[-1]
            findings.notices.append(f"the task cannot score a sample alone: {reason}")

    def _loss_of(self, alone: MicroBatch) -> float | None:
        """Return the loss of a single sample, or None if it cannot be read or has weight 0."""
        inputs = self._loaders.by_split["train"].read_in_process(alone)
        if isinstance(inputs, BadSample):
            return None  # the step itself reports the bad sample
        self._model.buffers.roll_back()
        # Mark it as padding, so that a task that collects metrics ignores it.
        output = self._model.forward(replace(alone, is_padding=True), inputs)
        return None if output.weight == 0 else float(output.loss)


@contextmanager
def _breakpoints_ignored() -> Iterator[None]:
    """Make `breakpoint()` do nothing inside the block."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        yield
    finally:
        sys.breakpointhook = hook
