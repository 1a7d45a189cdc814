"""The one training loop. Every rank runs it; app/assembly.py builds its parts."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from app.checkpoints.checkpointer import Checkpointer
from app.config.schema import Config
from app.errors import Refusal, suggest
from app.loading.bad_samples import BadSample
from app.loading.data_loaders import DataLoaders
from app.monitoring.alarms import Alarms
from app.monitoring.metrics import require_finite
from app.monitoring.observer import Observer
from app.monitoring.recorder import Recorder
from app.records.logs import numbers
from app.runtime.memory import PassOutOfMemory
from app.runtime.signals import CutShort
from app.training.best_task import TaskAtBest
from app.training.evaluation import evaluate
from app.training.model import WrappedModel
from app.training.progress import progress_at
from app.training.state import TrainState
from app.training.step import TrainStep
from app.training.updates import Optimizers


@dataclass
class Trainer:
    config: Config
    objective: str  # the metric that picks the best weights
    state: TrainState
    task_at_best: TaskAtBest
    loaders: DataLoaders
    model: WrappedModel
    optimizers: Optimizers
    train_step: TrainStep
    checkpointer: Checkpointer
    recorder: Recorder  # writes the logs and result.json
    alarms: Alarms  # tells all ranks at once of a signal, or that a checkpoint is overdue
    observer: Observer  # passes each event on to those two, the progress bar and callbacks

    def fit(self) -> dict[str, Any]:
        """Train from `state.step` to the end, or until a signal. Returns result.json's content."""
        first_step = self.state.step
        self.observer.on_start(first_step)
        try:
            return self.train_and_score()
        except CutShort:  # the run scores that split again when it continues
            return self.finish("interrupted", self.model.runtime.stop.signal)
        except BadSample:  # on all ranks at once, with the weights of the last whole step
            if self.state.step > first_step:
                self.recorder.flush()
                self.save_checkpoint()
                self.save_last_weights()
            raise
        except Exception:
            with suppress(Exception):  # the first error is the one to tell
                self.checkpointer.wait()
            raise

    def train_and_score(self) -> dict[str, Any]:
        state, loaders = self.state, self.loaders
        if state.is_validating:  # when the run stopped
            self.validate()

        while not (self.is_done() or self.is_paused()):
            self.observer.on_phase("data")
            batch = loaders.train_batch(state.step)
            progress = progress_at(state.step, loaders)
            try:
                step_metrics = self.train_step(batch, progress)  # forward, backward, clip, update
            except PassOutOfMemory as error:
                loaders.shrink_or_raise(error)
                continue  # the same step again, in smaller micro-batches
            state.step += 1
            state.metrics = {}  # they were of earlier weights
            self.observer.on_step(step_metrics)  # logs it

            signal, checkpoint_is_overdue = self.alarms.read()
            should_validate = self.is_validation_due()
            should_save = self.is_checkpoint_due(checkpoint_is_overdue)
            is_last = self.is_done() or self.is_paused()
            if should_validate or should_save or signal or is_last:
                # On a GPU the check for NaN lags a few steps. Catch up before scoring or saving.
                self.recorder.flush()
                state.metrics = step_metrics.means()
            if should_validate:
                self.validate()
            if self.is_done() or self.is_paused():
                break
            if signal:
                return self.finish("interrupted", signal)
            if should_save:
                # One that is timed must take as long as a last one would.
                self.save_checkpoint(in_background=not self.alarms.wants_a_timed_save)
            self.checkpointer.raise_if_failed()

        if not self.is_done():
            return self.finish("paused")
        # Score the last weights, unless that is done already, perhaps before a restart.
        if not state.scores("val"):
            self.validate()
        if not state.scores("test"):
            self.recorder.log(state.step, self.score("test"))
        self.score_best_weights()
        return self.finish("finished")

    def is_done(self) -> bool:
        is_out_of_patience = self.state.is_out_of_patience(self.config.train.patience)
        return self.state.step >= self.loaders.total_steps or is_out_of_patience

    def is_paused(self) -> bool:
        return self.state.step >= (self.config.train.stop_at or math.inf)

    def is_checkpoint_due(self, is_overdue: bool) -> bool:
        settings, step = self.config.train, self.state.step
        is_due = step % settings.checkpoint_every == 0 if settings.checkpoint_every else is_overdue
        is_kept = settings.keep_every is not None and step % settings.keep_every == 0
        return is_due or is_kept or self.alarms.wants_a_timed_save

    def is_validation_due(self) -> bool:
        every, step = self.config.train.validate_every, self.state.step
        return step % every == 0 if every else self.loaders.ends_an_epoch(step)

    def score(self, split: str) -> dict[str, Any]:
        self.observer.on_phase("evaluation")
        self.observer.before_storing()
        scores = evaluate(self.model, self.loaders, split, self.state.step)
        for key in self.loaders.sets_of(split) if split == "val" else []:
            require_finite(scores.get(f"{key}/loss", 0), "validation loss", self.state.step)
        self.state.add_scores(split, numbers(scores))
        return scores

    def validate(self) -> None:
        state = self.state
        state.is_validating = True
        scores = self.score("val")
        state.is_validating = False
        self.check_objective()
        is_best = state.update_best(self.objective, self.config.goal)
        if is_best:
            self.model.save_weights(self.recorder.folder.best)
            self.task_at_best.remember()
        # Not the extra one at the run's end, or an extended run would differ from a longer one.
        if self.is_validation_due():
            self.optimizers.on_validation(state.step, state.metrics, self.objective)
        if scores:
            self.recorder.log(state.step, scores)
            self.observer.on_validation(state.step, state.metrics, is_best, self.is_done())

    def check_objective(self) -> None:
        # Nothing is reported of a batch or a split whose weight is 0.
        is_reported = self.state.scores("train" if self.objective.startswith("train") else "val")
        if self.objective in self.state.metrics or not is_reported:
            return
        hint = suggest(self.objective, self.state.metrics)
        if self.config.objective != "val/loss" or self.config.train.patience:
            raise Refusal(f"the task does not report objective={self.objective}. {hint}")
        self.model.runtime.notices.add(
            f"the task reports no {self.objective}, so there is no best.pt; name one of its "
            "metrics in `objective`"
        )

    def score_best_weights(self) -> None:
        state = self.state
        if state.best_step == state.step:
            state.best_metrics = state.scores("val") | state.scores("test")
        for split in ("val", "test"):
            is_missing = self.loaders.sets_of(split) and not state.scores(split, of_best=True)
            if state.best_step and is_missing:
                with (
                    self.model.with_stored_weights(self.recorder.folder.best),
                    self.task_at_best.applied(),
                ):
                    scores = evaluate(self.model, self.loaders, split, state.best_step)
                state.best_metrics |= numbers(scores)

    def save_checkpoint(self, in_haste: bool = False, in_background: bool = False) -> None:
        self.observer.on_phase("checkpoint")
        step, began = self.state.step, time.monotonic()
        self.observer.before_storing()
        fields = {"step": step, "best": self.state.best_so_far(), **self.recorder.log_gauges(step)}
        when_whole = partial(self.recorder.note_checkpoint, self.loaders.as_it_runs(), fields)
        self.checkpointer.save(step, self.recorder.log_sizes(), when_whole, in_haste, in_background)
        self.alarms.note_checkpoint(time.monotonic() - began)

    def save_last_weights(self, **result_fields: Any) -> dict[str, Any]:
        return self.recorder.update_result(
            self.loaders.as_it_runs(),
            weights_sha256=self.model.save_weights(self.recorder.folder.weights),
            changed_by_forward=sorted(self.model.written_parameters),
            **result_fields,
        )

    def finish(self, status: str, signal: int | None = None) -> dict[str, Any]:
        state = self.state
        in_haste = signal is not None and self.alarms.awaits_requeue(signal)
        self.save_checkpoint(in_haste)
        if status == "paused" and not state.scores("val"):
            self.score("val")  # after the checkpoint, so that nothing which follows knows of it
        ending = {
            "status": status,
            "signal": signal,
            "stopped_early": state.is_out_of_patience(self.config.train.patience),
            "metrics": state.metrics,
        }
        if in_haste:
            if self.model.runtime.ranks.is_main:  # an earlier stop's would pass for this one's
                self.recorder.folder.weights.unlink(missing_ok=True)
            result = self.recorder.update_result(
                self.loaders.as_it_runs(), weights_sha256=None, **ending
            )
        else:
            result = self.save_last_weights(**ending)
        if status == "finished":
            self.train_step.hooks.call(
                "after_training",
                replace(self.model.module.progress, step=state.step, split="train"),
            )
        self.observer.on_end(state.step, state.metrics, status)
        return result
