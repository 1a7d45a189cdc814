"""Whether a job that a signal has stopped comes back, and who sees to that."""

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
    def __init__(self) -> None:
        """Before signals are caught: submitit's handler for this one requeues the job."""
        handler = signal.getsignal(signal.SIGUSR2)
        self.by_submitit = handler if callable(handler) else None

    def leave(self, number: int) -> NoReturn:
        """End a stopped job, and have it come back unless it was stopped for good."""
        requeue = self.by_submitit if number == signal.SIGUSR2 else None
        is_from_slurm = number != signal.SIGINT and "SLURM_JOB_ID" in os.environ
        if (requeue or is_from_slurm) and is_follower():
            sys.exit(0)  # SLURM may answer a failed task by killing rank 0 before it requeues
        # SLURM takes a job that exits within its grace time for one that has ended by itself.
        is_preempted = is_from_slurm and slurm_job.is_preempted()
        if is_preempted:
            fate = "requeued" if slurm_job.requeue() else "not requeued"
            terminal.notice(f"SLURM pre-empted this job, and it is {fate}")
        elif requeue and not slurm_job.is_ending():  # submitit would revive a cancelled job
            requeue(number, None)
        elif is_preempted is None and number == signal.SIGTERM:
            terminal.notice("scontrol does not say if this job was pre-empted; it is not requeued")
        raise Interrupted(number)

    def leave_unsaved(self, job: Job, number: int) -> NoReturn:
        """One slow start must not end a month's run, nor one that never starts queue for ever."""
        if self.by_submitit and number == signal.SIGUSR2 and not _may_begin_later(job):
            # The end of this stream is what its submitter is shown.
            message = "error: this job timed out before it could save, and is not requeued."
            print(message, "Give it more time.", file=sys.stderr)
            self.by_submitit = None
        self.leave(number)


def _may_begin_later(job: Job) -> bool:
    attempts = RunFolder(job.folder).result().get("attempts") or []
    begun = sum(each["slurm_job"] == os.environ.get("SLURM_JOB_ID") for each in attempts)
    starts_in_vain = int(os.environ.get("SLURM_RESTART_COUNT", 0)) - begun
    return job.config.mode == "train" and starts_in_vain < slurm_job.MOST_REQUEUES
