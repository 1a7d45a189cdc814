"""The logs, checkpoints and result of a run whose loop is a script."""

import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.config.job import Job, step_in_run
from app.config.schema import Config
from app.core.checkpoint import weights
from app.core.checkpoint.checkpointer import Checkpointer
from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.stop_sync import StopSync
from app.errors import Refusal, suggest
from app.launch.stopping import Stop
from app.runs.continuing import Start
from app.runs.logs import only_numbers
from app.runs.monitoring.gauges import Gauges
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observers
from app.runs.monitoring.progress import ProgressBar
from app.runs.monitoring.recorder import Recorder
from app.runs.monitoring.stopwatch import Stopwatch
from app.runs.monitoring.trackers import Trackers
from app.runs.provenance.origin import DataOrigin
from app.runs.results import begin_run
from app.scripts.modules import Modules
from app.scripts.rank_checks import meet_at
from app.training.bad_steps import BadSteps
from app.training.base_loop import BaseLoop, checkpoint_destination
from app.training.checkpoint_timer import CheckpointTimer
from app.training.state import TrainState


@dataclass
class Plan:
    """What a script's first loop has shown of the run. A checkpoint keeps it."""

    batch_size: int = 1
    workers: int = 0
    # The steps of that loop, of which a halving sweep takes fractions. None outside `epochs`.
    steps: int | None = None
    data: dict[str, Any] = field(default_factory=dict)  # the fields of a `DataOrigin`

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class ScriptRecord(BaseLoop):
    """Writes what a script's loop does into the run's folder."""

    def __init__(
        self, job: Job, start: Start, runtime: Runtime, stop: Stop, modules: Modules
    ) -> None:
        self._job, self._start, self._modules = job, start, modules
        self._stopwatch, self._parts = Stopwatch(), dict[str, Stateful]()
        observers, timer = (
            Observers(self._stopwatch),
            CheckpointTimer(runtime.ranks, runtime.notices),
        )
        super().__init__(
            config=job.config,
            objective=job.config.objective,
            state=TrainState(),
            runtime=runtime,
            bad_steps=BadSteps(job.config.train.max_bad_steps, runtime),
            checkpointer=Checkpointer(self._parts, checkpoint_destination(job), runtime),
            checkpoint_timer=timer,
            stop_sync=StopSync(runtime.ranks, lambda: stop.signal, timer.is_overdue),
            recorder=Recorder(job, runtime, None, Gauges(runtime, self._stopwatch), observers),
            observer=observers,
        )
        self._trackers = Trackers(job, runtime)
        self.plan, self.is_open = Plan(), False
        self.saved_step = 0  # of the newest checkpoint
        self._early_rows: list[dict[str, Any]] = []  # what is logged before the folder is open
        self._last_step: StepMetrics | None = None  # until its means are in the state
        self._previous_score_step = -1  # of the objective's score before the latest

    def open(self, undo: ExitStack) -> None:
        """Begin this attempt in the run's folder, which stays open until `undo` is closed."""
        self.is_open, self.saved_step = True, self.state.step
        if self._job.rung and self._rung_step() is None:
            raise Refusal(
                "a halving sweep cannot tell this script's length, since its first loop is not "
                "session.epochs over a loader with a length. Give hydra.sweeper.rungs as steps, "
                "such as [100,300]."
            )
        undo.callback(self._wait_quietly)
        if self.runtime.ranks.is_main:
            self.note_start(self._start)
            if self._start.changed("args"):
                self.runtime.notices.add(
                    "the objects given to session.track come from the checkpoint, so a flag that "
                    "only builds them, such as an optimizer's learning rate, has no effect"
                )
            begin_run(
                self._job,
                self.runtime,
                self.effective_config(),
                DataOrigin(**self.plan.data),
                step=self.state.step,
                total_steps=None,
                planned_steps=self.plan.steps,
                objective=self.objective,
            )
            self.open_logs(self._start)
            undo.callback(self.recorder.close)
            self.observer.add(undo.enter_context(closing(ProgressBar(None, self._stopwatch))))
        self.observer.add(undo.enter_context(closing(self._trackers)))
        self.observer.on_start(self.state.step)
        for row in self._early_rows:
            self.recorder.log(self.state.step, row)

    def _wait_quietly(self) -> None:
        """Let a checkpoint be written to its end, without hiding the error that ends the run."""
        with suppress(Exception):
            self.checkpointer.wait()

    def log(self, values: dict[str, Any], split: str = "train") -> None:
        """Log values at the current step, and keep the numbers for the result."""
        self.state.add_scores(split, only_numbers(values))
        if self.is_open:
            self.recorder.log(self.state.step, values)
        else:
            self._early_rows.append(values)

    def note_scores(self, split: str, scores: dict[str, float]) -> None:
        """Log the scores of `evaluate`, and write best.pt if the objective has improved."""
        state, judged_before = self.state, self.state.judged_step
        self.log(scores, split)
        if self.objective not in scores or not state.step:
            return
        is_best = state.update_best(self.objective, self.config.goal)
        if state.judged_step != judged_before:
            self._previous_score_step = judged_before or -1
        if is_best:
            state.best_metrics = scores
            self.save_weights(self.recorder.folder.best)
        self.observer.on_validation(state.step, scores, is_best, False)

    def report_step(self, metrics: StepMetrics) -> None:
        self._last_step = metrics
        # Most steps send nothing here, and need no meeting.
        if any(map(self.recorder.is_due, [*self.unchecked_steps, metrics])):
            meet_at(f"the end of step {metrics.step}", self.runtime.ranks)
        super().report_step(metrics)

    def settle(self, logs_last_step: bool = False) -> None:
        """Check and log all steps so far, and put the last one's means into the state."""
        self.runtime.synchronize()
        self.check_and_log_steps()
        if last := self._last_step:
            self.state.metrics |= last.means()
            if logs_last_step and last.step % self.config.train.log_every:
                self.recorder.log(last.step, last.logged())

    def is_paused(self) -> bool:
        """Tell whether the run has reached `train.stop_at`, or has a fresh score past its rung."""
        state = self.state
        is_scored = state.judged_step == state.step or self.objective.startswith("train/")
        is_at_rung = is_scored and state.step >= (self._rung_step() or sys.maxsize)
        return super().is_paused() or is_at_rung

    def save(
        self, parts: dict[str, Stateful], fast_exit: bool = False, in_background: bool = False
    ) -> None:
        self.checkpointer.wait()
        self._parts.clear()
        self._parts.update(parts)
        self.save_checkpoint(fast_exit, in_background)
        self.saved_step = self.state.step

    def forget_frozen_weights(self) -> None:
        """Make the next checkpoint write all weights, since the script has other modules now."""
        self.checkpointer.wait()
        self.checkpointer = Checkpointer(
            self._parts, checkpoint_destination(self._job), self.runtime
        )

    def end(
        self, status: str, signal: int | None = None, fast_exit: bool = False
    ) -> dict[str, Any]:
        """Write the weights and the result, and return the result."""
        self.checkpointer.wait()
        state, notices = self.state, self.runtime.notices
        if status == "finished" and self.objective not in state.metrics and state.step:
            if self.objective == "val/loss":
                self.objective = "train/loss"
            else:
                hint = suggest(self.objective, state.metrics)
                notices.add(f"the script has reported no objective={self.objective}. {hint}")
        if (
            status == "finished"
            and self._job.rung
            and state.judged_step is None
            and not self.config.objective.startswith("train/")
        ):
            notices.add(
                f"this job could not pause at its rung, since no session.evaluate gives "
                f"{self.config.objective}; to compare the training loss, set objective=train/loss"
            )
        fields = self.recorder.log_speed_and_memory(state.step)
        is_trains = self.objective.startswith("train/")
        result = self.write_ending(
            status,
            signal,
            fast_exit,
            step=state.step,
            objective=self.objective,
            best=state.best_so_far(),
            previous_score_step=state.step - 1 if is_trains else self._previous_score_step,
            **fields,
        )
        self.observer.on_end(state.step, state.metrics, status)
        return result

    def effective_config(self) -> Config:
        plan, settings = self.plan, self.config.dataloader
        size = min(plan.batch_size, int(settings.micro_batch_size or plan.batch_size))
        return self.config.with_dataloader(
            batch_size=plan.batch_size,
            num_workers=plan.workers,
            eval_batch_size=settings.eval_batch_size or size,
        )

    def save_weights(self, path: Path) -> str:
        gathered = weights.gather(self._modules.root, self.runtime)
        if self.runtime.ranks.is_main:
            weights.write(path, gathered)
        return weights.sha256(gathered)

    def _rung_step(self) -> int | None:
        rung = self._job.rung
        return step_in_run(rung, {"planned_steps": self.plan.steps}) if rung else None
