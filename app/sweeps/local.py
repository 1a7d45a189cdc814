"""The default launcher, which runs jobs on this machine. A failed job does not stop the rest."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from app import terminal
from app.core.distributed.allocation import allocation, is_follower
from app.errors import Interrupted, Refusal, describe
from app.launch.devices import choose_placement
from app.launch.starting import prestart_fork_server
from app.runner import Runner
from app.runs.cancelling import stopping_on_request
from app.sweeps.parallel import ParallelJobs
from app.sweeps.planning import (
    PlannedJob,
    Sweep,
    announce_skipped,
    check_targets,
    compose_all,
    is_cancelled_alone,
    plan_sweep,
    run_composed,
    unfinished,
)

_MAX_JOBS_AT_ONCE = 256


@contextmanager
def open_sweep(launcher: Any, jobs: Sequence[Sequence[str]], first: int) -> Iterator[Sweep]:
    """Plan the jobs, and yield a `Sweep` that runs them on this machine."""
    runner: Runner = launcher.task_function
    at_once = _jobs_at_once(launcher.parallel)
    # With a process for each job, no state leaks between jobs, and a crash ends only one of them.
    runner.isolate_jobs = True
    with (
        plan_sweep(launcher, compose_all(launcher, jobs, first)) as planned,
        stopping_on_request(cast(Path, runner.sweep_folder)),
    ):
        timed_modes = {entry.job.config.mode for entry in planned} & {"tune", "profile"}
        if timed_modes and at_once != 1:
            raise Refusal(
                f"mode={min(timed_modes)} takes timings, which other jobs would disturb. Leave "
                "hydra.launcher.parallel out."
            )
        yield Sweep(planned, partial(_run, launcher, at_once))


def _jobs_at_once(parallel: Any) -> int | None:
    """Check hydra.launcher.parallel, and return it as a count, or None for auto."""
    # The count may be a string, since ${oc.env:...} gives one.
    if parallel != "auto" and not (
        str(parallel).isdecimal() and 1 <= int(parallel) <= _MAX_JOBS_AT_ONCE
    ):
        raise Refusal(
            f"hydra.launcher.parallel={parallel} is not valid. Give auto, or a count from 1 to "
            f"{_MAX_JOBS_AT_ONCE}."
        )
    at_once = None if parallel == "auto" else int(parallel)
    if at_once != 1 and (started := allocation()):
        raise Refusal(
            f"all the ranks that {started.starter} started must run the same job, so jobs cannot "
            "run in parallel. Leave hydra.launcher.parallel out, or start the sweep as one process."
        )
    return at_once


def _run(launcher: Any, at_once: int | None, entries: list[PlannedJob]) -> None:
    # Under srun or torchrun, every rank runs this, and all must enter every job together.
    to_run = entries if allocation() else unfinished(entries)
    prestart_fork_server([entry.job for entry in to_run])
    # `choose_placement` refuses a job that this machine cannot run.
    placed = [(entry, choose_placement(entry.job.config)) for entry in to_run]
    check_targets(to_run)
    for entry in to_run:
        entry.reserve()
    announce_skipped(entries)
    if at_once == 1:
        _run_in_turn(launcher, to_run)
    elif to_run:
        ParallelJobs(launcher, placed, at_once).run()


def _run_in_turn(launcher: Any, to_run: list[PlannedJob]) -> None:
    for number, entry in enumerate(to_run, 1):
        if not is_follower():
            terminal.say(f"\njob {number} of {len(to_run)}: {entry.job.folder.name}", "bold")
        composed = entry.composition.config()
        try:
            error = run_composed(composed, launcher.hydra_context, launcher.task_function)
        except Interrupted:
            if allocation() or not is_cancelled_alone(entry.job, launcher.task_function):
                raise
            continue
        if error:
            if allocation():
                raise error  # the other ranks cannot be brought back in step
            print(describe(error), file=sys.stderr)
