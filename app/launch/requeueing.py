"""Decides whether a job that a signal has stopped goes back into SLURM's queue."""

import os
import signal
import sys
from typing import NoReturn

from app import terminal
from app.config.job import Job
from app.core.distributed.allocation import is_follower
from app.errors import Interrupted
from app.launch import slurm_job
from app.runs.folder import RunFolder


class Requeueing:
    """Ends a stopped job, and requeues it through submitit or scontrol where that is due."""

    def __init__(self) -> None:
        """Remember submitit's SIGUSR2 handler, which requeues the job.

        Create this object before `catching_signals` replaces that handler.
        """
        handler = signal.getsignal(signal.SIGUSR2)
        self.submitit_handler = handler if callable(handler) else None

    def exit_stopped(self, number: int) -> NoReturn:
        """End a job that signal `number` stopped. Requeue it after a timeout or pre-emption."""
        requeue = self.submitit_handler if number == signal.SIGUSR2 else None
        is_from_slurm = number != signal.SIGINT and "SLURM_JOB_ID" in os.environ
        if (requeue or is_from_slurm) and is_follower():
            sys.exit(0)  # SLURM may answer a failed task by killing rank 0 before it requeues
        # SLURM does not requeue a job that exits within its grace time, as it seems to be done.
        is_preempted = is_from_slurm and slurm_job.is_preempted()
        if is_preempted:
            fate = "requeued" if slurm_job.requeue() else "not requeued"
            terminal.notice(f"SLURM pre-empted this job, and it is {fate}")
        elif requeue and not slurm_job.is_ending():  # submitit would revive a cancelled job
            requeue(number, None)
        elif is_preempted is None and number == signal.SIGTERM:
            terminal.notice(
                "scontrol does not say if this job was pre-empted; it is not requeued, so submit "
                "it again to continue"
            )
        raise Interrupted(number)

    def exit_unsaved(self, job: Job, number: int) -> NoReturn:
        """End a job that signal `number` stopped before it could save.

        A training job that timed out is requeued a few times only. One slow start must not end a
        month's run, but a job that can never start in time must not be requeued for ever.
        """
        if self.submitit_handler and number == signal.SIGUSR2 and not _deserves_another_start(job):
            # Whoever submitted the job is shown the end of its stderr.
            message = "error: this job timed out before it could save, and is not requeued."
            print(message, "Raise its time limit.", file=sys.stderr)
            self.submitit_handler = None
        self.exit_stopped(number)


def _deserves_another_start(job: Job) -> bool:
    """Tell whether this is a training job that has not yet wasted too many starts.

    A start is wasted if it ended before it was recorded as an attempt in the run's folder.
    """
    attempts = RunFolder(job.folder).result().get("attempts") or []
    begun = sum(each["slurm_job"] == os.environ.get("SLURM_JOB_ID") for each in attempts)
    wasted_starts = int(os.environ.get("SLURM_RESTART_COUNT", 0)) - begun
    return job.config.mode == "train" and wasted_starts < slurm_job.MAX_REQUEUES
