"""Runs a job in its mode.

Each mode is a module here, with a `run(job, ranks, stop)` that returns the stored result.
"""

import importlib
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from app.config.job import Job
from app.core.distributed.ranks import Ranks
from app.errors import Failure
from app.launch import slurm_job
from app.launch.requeueing import Requeueing
from app.launch.starting import started_ranks
from app.launch.stopping import Stop, catching_signals
from app.runs.attempt import lock_job_folder, recording_failure
from app.runs.summary import objective_of, summarize


def run(job: Job) -> float | None:
    """Run a job in its folder, and return its objective."""
    requeueing = Requeueing()
    with catching_signals(announce=True) as stop:
        try:
            result = attempt(job, stop)
        except KeyboardInterrupt:
            requeueing.exit_unsaved(job, stop.signal or signal.SIGINT)
        # A signal that came too late to stop this job must still stop the sweep's next job.
        has_next = job.in_sweep and not requeueing.submitit_handler
        if result["status"] == "interrupted" or (stop.signal and has_next):
            # Signals are still caught here, since SLURM answers a requeue with more of them.
            requeueing.exit_stopped(stop.signal or result["signal"])
    if result["status"] == "failed":
        raise Failure(result["error"])
    return objective_of(result)


def attempt(job: Job, stop: Stop) -> dict[str, Any]:
    """Lock the job's folder, run its mode, and return the stored result.

    The caller decides what happens after a signal, such as whether the job is requeued.
    """
    with locked_job(job) as (job, ranks):
        # Some modes import torch, which must find the environment that `locked_job` has set.
        mode = importlib.import_module(f"app.modes.{job.config.mode}")
        with recording_failure(job, ranks.size > 1, lambda: stop.signal):
            result: dict[str, Any] = mode.run(job, ranks, stop)
        if ranks.is_main:
            summarize(result, job)
    return result


@contextmanager
def locked_job(job: Job) -> Iterator[tuple[Job, Ranks]]:
    """Join the ranks that srun or torchrun has started, and lock the job's folder for the block."""
    slurm_job.require_granted_gpus(job.config)
    ranks = started_ranks(job.config)
    with lock_job_folder(job) if ranks.is_main else nullcontext(job) as job:
        yield replace(job, folder=ranks.broadcast(job.folder)), ranks
