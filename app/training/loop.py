"""The one training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from app.config.job import Job
from app.errors import Refusal, suggest
from app.records.continuing import Start
from app.records.folder import RunFolder
from app.records.logs import numbers
from app.runtime.plain import Runtime
from app.runtime.signals import Stop
from app.training import checkpoint
from app.training.batches import Share
from app.training.callbacks import Callbacks
from app.training.evaluation import evaluate
from app.training.gauges import Gauges
from app.training.metrics import Ledger, StepReadings, require_finite, weighted_means
from app.training.opening import open_job
from app.training.recorder import Recorder, begin_run
from app.training.session import Session
from app.training.step import Stepper
from app.training.stopwatch import Stopwatch
from app.training.watcher import Watcher

_SECONDS_BETWEEN_CHECKPOINTS = 300


def train(job: Job, start: Start, watcher: Watcher, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    """Train on this rank, and return the result as it is stored."""
    kept = checkpoint.noted(start, "found_sizes")
    with open_job(job, runtime, kept) as session, closing(Recorder(job, session)) as recorder:
        training = _Training(job, start, session, recorder, watcher, stop)
        if runtime.ranks.leads:
            training.open_folder(start)
        return training.run()


class _Training:
    def __init__(
        self,
        job: Job,
        start: Start,
        session: Session,
        recorder: Recorder,
        watcher: Watcher,
        stop: Stop,
    ) -> None:
        self.job, self.session, self.recorder, self.watcher = job, session, recorder, watcher
        self.config, self.ranks, self.stop = job.config, session.runtime.ranks, stop
        self.total_steps = self.config.train.total_steps(session.epochs.steps)
        self.objective = _objective(session)
        self.stepper = Stepper(session, watcher)
        self.standing = checkpoint.restore(start, session, self.stepper)
        self.ledger = Ledger(session.runtime.device, self.standing.step)
        self.callbacks = Callbacks(
            job, session, recorder, self.total_steps, checkpoint.noted(start, "callbacks")
        )
        self.stopwatch = Stopwatch()
        self.gauges = Gauges(session.runtime, self.stopwatch, recorder)
        self.saved_at = time.monotonic()
        self.news: Callable[[], list[int]] = list

    def run(self) -> dict[str, Any]:
        standing, settings = self.standing, self.config.train
        self.watcher.before_training(self.session, standing.step)
        self.callbacks.call("on_start", standing.step)
        self.stopwatch.skip_time()
        for _ in self.take_steps():
            self.ledger.newest_landed()
            signal, save_is_overdue, gauges_are_due, behind = self.news()
            every = settings.checkpoint_every
            save_is_due = standing.step % every == 0 if every else save_is_overdue
            if gauges_are_due:
                self.gauges.log(max(0, standing.step - behind))
            validate = standing.step % (settings.validate_every or self.session.epochs.steps) == 0
            if not (validate or signal or save_is_due or self.is_over()):
                self.log(up_to=standing.step - behind)
                continue

            self.catch_up()
            if validate:
                self.validate()
            if self.is_over():
                break
            if signal:
                return self.conclude("interrupted", signal)
            if save_is_due:
                self.save()
            self.stopwatch.skip_time()

        # A run that was killed while it finished may have its scores already.
        if not self.has_scores("val"):
            self.validate()
        if not self.has_scores("test"):
            self.score_test()
        return self.conclude("finished", None)

    def take_steps(self) -> Iterator[None]:
        while not self.is_over():
            for share, batches in self.session.serve_steps(self.standing.step, self.total_steps):
                if not self.take_step(share, batches):
                    break  # and serve that step again, in smaller pieces
                yield

    def take_step(self, share: Share, batches: Iterator[Any]) -> bool:
        standing, optimizer = self.standing, self.stepper.optimizer
        self.stopwatch.begin_step()
        optimizer.set_rates(standing.step, self.total_steps)
        batches = self.stopwatch.waiting_for(batches)
        readings = self.stepper.step(standing.step, share, batches, self.send_news)
        if readings is None:
            return False
        standing.step += 1
        standing.metrics = {}
        self.ledger.add(StepReadings(standing.step, optimizer.rate, readings))
        self.stopwatch.end_step(share.batch_size)
        self.recorder.advance(standing.step)
        self.watcher.after_step(self.session, standing.step, readings)
        if self.callbacks.have("on_step"):
            self.ledger.newest_landed(wait=True)
            means = weighted_means(readings, self.ranks, "train")
            self.callbacks.call("on_step", standing.step, means | {"train/lr": optimizer.rate})
        return True

    def send_news(self) -> None:
        """The ranks agree on what only some of them may have seen."""
        self.news = self.ranks.begin_highest(
            lambda: [
                self.stop.signal,
                time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS,
                self.gauges.are_due(),
                self.ledger.most_behind(),
            ]
        )

    def is_over(self) -> bool:
        return self.standing.step >= self.total_steps or self.standing.is_out_of_patience(
            self.config
        )

    def log(self, up_to: int, keep_last: bool = False) -> None:
        for entry in self.ledger.take(up_to):
            is_due = entry.step % self.config.train.log_every == 0 or entry.step == self.total_steps
            if is_due or (keep_last and entry.step == up_to):
                self.standing.metrics = means = weighted_means(entry.readings, self.ranks, "train")
                if is_due:
                    speed = self.stopwatch.speed()["samples_per_second"]
                    self.recorder.trained(entry.step, means | {"train/lr": entry.rate}, speed)

    def catch_up(self) -> None:
        """Wait for the device, so that nothing is scored or saved after a loss that is NaN."""
        self.log(up_to=self.ledger.newest_landed(wait=True), keep_last=True)
        self.stopwatch.count_time()

    def has_scores(self, split: str) -> bool:
        return f"{split}/loss" in self.standing.metrics

    def validate(self) -> None:
        standing = self.standing
        scores = evaluate(self.session, "val")
        require_finite(scores.get("val/loss", 0), "validation loss", standing.step)
        standing.metrics |= numbers(scores)
        split = self.objective.partition("/")[0]
        if self.has_scores(split) and self.objective not in standing.metrics:
            hint = suggest(self.objective, standing.metrics)
            raise Refusal(f"the task does not report objective={self.objective}. {hint}")
        value = standing.metrics.get(self.objective)
        is_best = value is not None and standing.judge(value, self.config)
        # The closing summary shows the last scores.
        self.recorder.scored(standing.step, scores, is_best, show=not self.is_over())
        if scores:
            self.callbacks.call("on_validation", standing.step, standing.metrics)

    def score_test(self) -> None:
        scores = evaluate(self.session, "test")
        self.standing.metrics |= numbers(scores)
        self.recorder.scored(self.standing.step, scores, is_best=False, show=False)

    def save(self) -> None:
        standing, gauged = self.standing, self.gauges.log(self.standing.step)
        callbacks, logs = self.callbacks.states(), self.recorder.log_sizes()
        path = checkpoint.save(self.job, self.session, self.stepper, standing, callbacks, logs)
        self.recorder.update(standing, checkpoint=path and path.name, **gauged)
        self.saved_at = time.monotonic()

    def conclude(self, status: str, signal: int | None) -> dict[str, Any]:
        self.save()
        stopped_early = self.standing.is_out_of_patience(self.config)
        result = self.recorder.conclude(
            self.standing, status=status, signal=signal, stopped_early=stopped_early
        )
        self.callbacks.call("on_end", self.standing.step, self.standing.metrics, status)
        return result

    def open_folder(self, start: Start) -> None:
        self.session.notices += start.notices
        if self.is_over() and not start.in_place:
            self.session.notices.append(
                f"nothing is left to train: the checkpoint is at step {self.standing.step}, and "
                f"this run has {self.total_steps} steps at {self.session.epochs.steps} an epoch; "
                "raise train.epochs, train.max_steps or train.patience to go on"
            )
        begin_run(
            self.job,
            self.session,
            step=self.standing.step,
            total_steps=self.total_steps,
            steps_per_epoch=self.session.epochs.steps,
            objective=self.objective,
        )
        log_sizes = checkpoint.rewind_folder(start, self.standing, RunFolder(self.job.folder))
        self.recorder.open(self.standing.step, self.total_steps, log_sizes)


def _objective(session: Session) -> str:
    config = session.config
    if "val" in session.sizes or config.debug.overfit or config.objective.startswith("train/"):
        return config.objective
    if config.objective != "val/loss" or config.train.patience:
        asked = "train.patience" if config.train.patience else f"objective={config.objective}"
        raise Refusal(f"{asked} needs a validation split. Give the data a `val`.")
    session.notices.append("the data has no `val`, so the objective is train/loss")
    return "train/loss"
