"""What the built-in loop and a script's own loop both do: log steps, save, and end the run."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from app.config.job import Job
from app.config.schema import Config
from app.core.checkpoint import folders as checkpoint_folders
from app.core.checkpoint.checkpointer import Checkpointer
from app.core.checkpoint.stored import Checkpoint
from app.core.checkpoint.writing import Destination
from app.core.distributed.base import Runtime
from app.core.stop_sync import StopSync
from app.launch import slurm_job
from app.runs.attempt import checked_folder
from app.runs.continuing import Start
from app.runs.folder import RunFolder, as_yaml
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observers
from app.runs.monitoring.recorder import Recorder
from app.training.bad_steps import BadSteps
from app.training.checkpoint_timer import CheckpointTimer
from app.training.state import TrainState

# A step is checked for NaN only once this many later steps are queued, so the GPU never idles.
_GPU_LAG = 2


def checkpoint_destination(job: Job) -> Destination:
    """Return where the job's checkpoints go, and what they hold besides the state."""
    folder = RunFolder(job.folder)
    return Destination(
        folder.checkpoints,
        keep_every=job.config.train.keep_every,
        best_weights=folder.best,
        texts={"portable.yaml": as_yaml(job.portable)},
        check=partial(checked_folder, job),
    )


@dataclass
class BaseLoop(ABC):
    """Keeps the logs, the checkpoints and the result of one training run, on one rank."""

    config: Config
    objective: str  # the metric that picks the best weights
    state: TrainState
    runtime: Runtime
    bad_steps: BadSteps
    checkpointer: Checkpointer
    checkpoint_timer: CheckpointTimer
    stop_sync: StopSync  # tells all ranks at once of a signal, or that a checkpoint is overdue
    recorder: Recorder  # writes the logs and result.json
    observer: Observers  # passes each event on to the stopwatch, the progress bar and callbacks
    unchecked_steps: deque[StepMetrics] = field(default_factory=deque, kw_only=True)

    @abstractmethod
    def effective_config(self) -> Config:
        """Return the config with the batch sizes that are really used."""

    @abstractmethod
    def save_weights(self, path: Path) -> str:
        """Write the weights, and return their hash. It is a collective."""

    def check_state(self, in_background: bool) -> None:  # noqa: B027
        """Run any safeguards that must pass before the state is saved."""

    def note_start(self, start: Start) -> None:
        """Add the notices about what this attempt starts from. Only rank 0 calls this."""
        self.runtime.notices.add(*start.notices)
        result = self.recorder.folder.result()
        if start.in_place and self.config.portable and result.get("attempts"):
            then = result["attempts"][-1]["versions"]["torch"]
            if then != metadata.version("torch"):
                self.runtime.notices.add(
                    "rounding may differ from here on: portable=true holds for one version of "
                    f"torch, and the run had {then}"
                )
        before = result.get("execution", {}).get("threads")
        now = torch.get_num_threads()
        if start.in_place and not self.config.threads and before not in (None, now):
            self.runtime.notices.add(
                "rounding may differ from here on: the number of threads per rank is now "
                f"{now}, not {before}"
            )

    def open_logs(self, start: Start) -> None:
        """Bring best.pt and the logs back to the start's checkpoint. Only rank 0 calls this."""
        best = self.recorder.folder.best
        if start.checkpoint and self.state.best is not None:
            Checkpoint(start.checkpoint).copy_best_to(best)
        else:
            best.unlink(missing_ok=True)
        log_sizes = checkpoint_folders.rewind(start.checkpoint, start.in_place)
        self.recorder.open(self.state.step, log_sizes)

    def report_step(self, metrics: StepMetrics) -> None:
        """Show a step to the observers, and log the steps whose values have reached the host."""
        # Observers must not be shown the values of a step that ends the run.
        if self.observer.reads_step_values:
            self.bad_steps.check(metrics)
        self.observer.on_step(metrics)
        self.unchecked_steps.append(metrics)
        self.check_and_log_steps(leave=_GPU_LAG if self.runtime.device.type == "cuda" else 0)

    def check_and_log_steps(self, leave: int = 0) -> None:
        """Check the pending steps for NaN and log them, except for the newest `leave` steps."""
        while len(self.unchecked_steps) > leave:
            metrics = self.unchecked_steps.popleft()
            self.bad_steps.check(metrics)
            self.recorder.log_step(metrics)

    def has_stopped_early(self) -> bool:
        return self.state.is_out_of_patience(self.config.train.patience)

    def is_paused(self) -> bool:
        """Tell whether the run has reached `train.stop_at`."""
        return self.state.step >= (self.config.train.stop_at or math.inf)

    def is_checkpoint_due(self, is_overdue: bool) -> bool:
        """Tell whether to save now. Without `train.checkpoint_every`, the clock decides.

        `is_overdue` says whether five minutes have passed since the last checkpoint.
        """
        settings, step = self.config.train, self.state.step
        is_due = step % settings.checkpoint_every == 0 if settings.checkpoint_every else is_overdue
        is_kept = settings.keep_every is not None and step % settings.keep_every == 0
        return is_due or is_kept or self.checkpoint_timer.should_measure_a_save

    def save_checkpoint(self, fast_exit: bool = False, in_background: bool = False) -> None:
        self.observer.on_phase("checkpoint")
        step, began = self.state.step, time.monotonic()
        self.check_state(in_background)
        fields = {"step": step, "best": self.state.best_so_far()}
        fields |= self.recorder.log_speed_and_memory(step)
        on_commit = partial(self.recorder.note_checkpoint, self.effective_config(), fields)
        self.checkpointer.save(
            step, self.recorder.flush_logs(), on_commit, fast_exit, in_background
        )
        self.checkpoint_timer.note_checkpoint(time.monotonic() - began)

    def save_last_weights(self, **result_fields: Any) -> dict[str, Any]:
        """Write weights.pt, add its hash and these fields to result.json, and return the result."""
        sha256 = self.save_weights(self.recorder.folder.weights)
        return self.recorder.update_result(
            self.effective_config(), weights_sha256=sha256, **result_fields
        )

    def is_slurm_waiting(self, signal: int | None) -> bool:
        """Tell whether SLURM waits to requeue the job after this signal. It is a collective."""
        if signal is None:
            return False
        ranks = self.runtime.ranks
        return ranks.broadcast(ranks.is_main and slurm_job.will_requeue_after(signal))

    def write_ending(
        self, status: str, signal: int | None, fast_exit: bool, **more: Any
    ) -> dict[str, Any]:
        """Write weights.pt, unless `fast_exit` saves that time, and write and return the result."""
        ending = {
            "status": status,
            "signal": signal,
            "stopped_early": self.has_stopped_early(),
            "metrics": self.state.metrics,
        }
        if not fast_exit:
            return self.save_last_weights(**ending, **more)
        if self.runtime.ranks.is_main:  # an older weights.pt would be taken for this step's
            self.recorder.folder.weights.unlink(missing_ok=True)
        return self.recorder.update_result(
            self.effective_config(), weights_sha256=None, **ending, **more
        )
