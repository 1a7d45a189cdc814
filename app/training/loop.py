"""The built-in training loop. Every rank runs it, and app/assembly.py builds its parts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from app.config.schema import Config
from app.core.loading.bad_samples import BadSample
from app.core.optional_methods import LAST_WEIGHTS_HOOK, LATE_EPOCH_HOOK
from app.core.system.memory import PassOutOfMemory
from app.errors import Refusal, suggest
from app.launch.stopping import ValidationInterrupted
from app.runs.logs import only_numbers
from app.runs.monitoring.metrics import StepMetrics, require_finite
from app.training.base_loop import BaseLoop
from app.training.data.data_loaders import DataLoaders
from app.training.evaluation import evaluate, weight_fingerprints
from app.training.mean_check import MeanCheck
from app.training.model.wrapped import WrappedModel
from app.training.optim.updates import Optimizers
from app.training.progress import Progress, progress_at
from app.training.step import TrainStep


@dataclass
class Trainer(BaseLoop):
    """Runs the steps, validations and checkpoints of one training run, on one rank."""

    loaders: DataLoaders
    model: WrappedModel
    optimizers: Optimizers
    train_step: TrainStep

    def __post_init__(self) -> None:
        self.first_step = self.state.step
        self.are_scores_stale = False  # whether a hook has changed the weights after validation
        self.mean_check = MeanCheck(self.model, self.loaders)

    def fit(self) -> dict[str, Any]:
        """Train from `state.step` to the end or until a signal, and return the run's result."""
        try:
            if signal := self.train(until=self.config.train.stop_at):
                return self.finish("interrupted", signal)
            if not self.is_done():
                return self.finish("paused")
            self.score_final_weights()
            return self.finish("finished")
        except ValidationInterrupted:  # a signal came during scoring, which is repeated on resume
            return self.finish("interrupted", self.loaders.stop.signal)
        except BadSample:  # all ranks raise it, with the weights of the last complete step
            if self.state.step > self.first_step:
                self.check_and_log_steps()
                self.save_checkpoint()
                self.save_last_weights()
            raise
        except Exception:
            with suppress(Exception):  # the first error is the one to report
                self.checkpointer.wait()
            raise

    def train(self, until: int | None = None) -> int:
        """Train to the run's end or to step `until`. Return the signal that came first, or 0."""
        state = self.state

        def is_done_or_paused() -> bool:
            return self.is_done() or (until is not None and state.step >= until)

        self.train_step.audit.start(state.step)
        self.observer.on_start(state.step)
        if state.is_validating:  # the run was stopped in the middle of a validation
            self.validate()

        while not is_done_or_paused():
            step_metrics = self.take_step()
            self.report_step(step_metrics)

            flags = self.stop_sync.flags()
            should_validate = self.is_validation_due() or self.model.module.requests.should_stop
            should_save = self.is_checkpoint_due(bool(flags.is_checkpoint_overdue))
            if should_validate or should_save or flags.signal or is_done_or_paused():
                # On a GPU the check for NaN lags a few steps. Catch up before scoring or saving.
                self.check_and_log_steps()
                state.metrics = step_metrics.means()
            if should_validate:
                self.validate()
            else:
                self.end_epoch_if_due()
            if is_done_or_paused():
                break
            if flags.signal:
                return flags.signal
            if should_save:
                # The save that is measured must block, as the save after SLURM's warning will.
                self.save_checkpoint(in_background=not self.checkpoint_timer.should_measure_a_save)
            self.checkpointer.raise_if_failed()
        return 0

    def take_step(self) -> StepMetrics:
        """Run the next step.

        If it runs out of memory and `micro_batch_size` is `auto`, run it again in smaller
        micro-batches.
        """
        state, loaders = self.state, self.loaders
        loaders.before_step(state.step)
        while True:
            self.observer.on_phase("data")
            batch = loaders.train_batch(state.step)
            progress = progress_at(state.step, loaders)
            try:
                metrics = self.train_step(batch, progress)
                break
            except PassOutOfMemory as error:
                loaders.shrink_or_raise(error)
        self.optimizers.after_step(progress, metrics.means)
        state.step += 1
        state.metrics = {}  # they belonged to the previous weights
        if state.step == self.first_step + 2:  # the optimizers have state by now
            self.optimizers.check_storable()
        self.mean_check.after_step(batch)
        self.train_step.audit.after_step(state.step)
        return metrics

    def is_done(self) -> bool:
        """Tell whether the run has made all its steps, or has stopped early."""
        return self.state.step >= self.loaders.total_steps or self.has_stopped_early()

    def has_stopped_early(self) -> bool:
        return super().has_stopped_early() or self.model.module.requests.should_stop

    def end_epoch_if_due(self) -> None:
        """Call the task's hook that follows an epoch and its validation, and log its metrics."""
        hooks, state = self.train_step.hooks, self.state
        if not (hooks.has(LATE_EPOCH_HOOK) and state.step):
            return
        progress = progress_at(state.step - 1, self.loaders)
        if progress.ends_epoch or self.model.module.requests.should_stop:
            self.check_and_log_steps()
            before = weight_fingerprints(self.model)
            metrics = hooks.after_validated_epoch(progress)
            self.are_scores_stale = self.have_weights_changed(before)
            state.metrics |= metrics
            self.optimizers.after_step(progress, lambda: metrics)
            self.recorder.log(state.step, metrics)

    def is_validation_due(self) -> bool:
        every, step = self.config.train.validate_every, self.state.step
        return step % every == 0 if every else self.loaders.ends_an_epoch(step)

    def score(self, split: str) -> dict[str, Any]:
        """Score the current weights on a split, and add the scores to the state's metrics."""
        self.observer.on_phase("evaluation")
        self.mean_check.before_scoring(split)
        self.train_step.audit.check_state()
        scores = evaluate(self.model, self.loaders, split, self.state.step)
        if split == "val":
            for key in self.loaders.dataset_names(split):
                require_finite(scores.get(f"{key}/loss", 0), "validation loss", self.state.step)
        self.state.add_scores(split, only_numbers(scores))
        return scores

    def validate(self) -> None:
        """Score `val`, write best.pt if the objective has improved, and report the scores."""
        state = self.state
        state.is_validating = True
        scores = self.score("val")
        state.is_validating = False
        # The epoch's last hook may change the weights, or may be what reports the objective.
        is_objective_known = self.objective in scores
        if not is_objective_known:
            self.end_epoch_if_due()
        self.check_objective()
        is_best = state.update_best(self.objective, self.config.goal)
        if is_best:
            self.model.save_weights(self.recorder.folder.best)
            self.model.task_at_best.remember()
        if is_objective_known:
            self.end_epoch_if_due()
        # Schedulers do not see the extra validation at the run's end. If they did, a run that is
        # extended later would differ from one that was longer from the start.
        if self.is_validation_due():
            self.optimizers.on_validation(state.step, state.metrics, self.objective)
        if scores:
            self.recorder.log(state.step, scores)
            self.observer.on_validation(state.step, state.metrics, is_best, self.is_done())

    def check_objective(self) -> None:
        """Refuse an objective that the task does not report. For the default, only add a notice."""
        # A batch or a split whose weight is 0 reports no metrics at all, which is no error.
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

    def score_final_weights(self) -> None:
        """Score the last and the best weights on `val` and `test`, where scores are missing."""
        state = self.state
        if not state.scores("val"):
            self.validate()
        if not state.scores("test"):
            self.recorder.log(state.step, self.score("test"))
        if state.best_step == state.step and not self.are_scores_stale:
            state.best_metrics = state.scores("val") | state.scores("test")
        for split in ("val", "test"):
            is_missing = self.loaders.dataset_names(split) and not state.scores(split, of_best=True)
            if state.best_step and is_missing:
                with self.model.with_best_weights(self.recorder.folder.best):
                    scores = evaluate(self.model, self.loaders, split, state.best_step)
                state.best_metrics |= only_numbers(scores)

    def finish_weights(self) -> None:
        """Let the task change the last weights, and score them again if any hook has done so."""
        hooks, state = self.train_step.hooks, self.state
        if hooks.has(LAST_WEIGHTS_HOOK):
            before = weight_fingerprints(self.model)
            hooks.call(LAST_WEIGHTS_HOOK, self.last_progress())
            self.are_scores_stale |= self.have_weights_changed(before)
        if self.are_scores_stale:
            state.metrics = state.scores("train")
            self.score("val")
            self.score("test")

    def have_weights_changed(self, before: Mapping[Any, object]) -> bool:
        """Compare the weights with earlier fingerprints. It is a collective."""
        is_changed = before != weight_fingerprints(self.model)
        return self.runtime.ranks.is_true_on_any(is_changed)

    def last_progress(self) -> Progress:
        return replace(self.model.module.progress, step=self.state.step, split="train")

    def effective_config(self) -> Config:
        return self.loaders.effective_config()

    def save_weights(self, path: Path) -> str:
        return self.model.save_weights(path)

    def check_state(self, in_background: bool) -> None:
        self.train_step.audit.check_state()
        self.loaders.check_unchanged(with_trial=True, at_any_cost=not in_background)

    def save_last_weights(self, **result_fields: Any) -> dict[str, Any]:
        changed = sorted(self.model.inventory.changed_by_forward)
        return super().save_last_weights(changed_by_forward=changed, **result_fields)

    def finish(self, status: str, signal: int | None = None) -> dict[str, Any]:
        """Save a checkpoint and weights.pt, and write and return the run's result."""
        state, fast_exit = self.state, self.is_slurm_waiting(signal)
        self.save_checkpoint(fast_exit)
        if status == "paused" and not state.scores("val"):
            # This comes after the checkpoint, so it has no effect on the run once that continues.
            self.score("val")
        if status == "finished":
            self.finish_weights()
        result = self.write_ending(status, signal, fast_exit)
        if status == "finished":
            self.train_step.hooks.call("after_training", self.last_progress())
        self.observer.on_end(state.step, state.metrics, status)
        return result
