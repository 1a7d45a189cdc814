"""The default launcher: jobs on this machine, each whatever becomes of the others."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from app import terminal
from app.core.distributed.allocation import allocation, is_follower
from app.errors import Refusal, describe
from app.launch.devices import place
from app.launch.starting import warm_up
from app.runner import Runner
from app.sweeps.parallel import Parallel
from app.sweeps.planning import Planned, Sweep, check_targets, planning, run_composed, unfinished

_MOST_AT_ONCE = 256


@contextmanager
def open_sweep(launcher: Any, jobs: Sequence[Sequence[str]], first: int) -> Iterator[Sweep]:
    runner: Runner = launcher.task_function
    at_once = _jobs_at_once(launcher.parallel)
    # Then nothing leaks from job to job, and one that crashes its process takes no other along.
    runner.isolate_jobs = True
    with planning(launcher, jobs, first) as planned:
        for mode in {entry.job.config.mode for entry in planned} & {"tune", "profile"}:
            if at_once != 1:
                raise Refusal(
                    f"mode={mode} takes timings, which other jobs would disturb. Leave "
                    "hydra.launcher.parallel out."
                )
        yield Sweep(planned, partial(_run, launcher, at_once))


def _jobs_at_once(parallel: Any) -> int | None:
    """None for auto."""
    # ${oc.env:...} gives text.
    if parallel != "auto" and not (
        str(parallel).isdecimal() and 1 <= int(parallel) <= _MOST_AT_ONCE
    ):
        raise Refusal(
            f"hydra.launcher.parallel={parallel} is not valid. Give auto, or a count from 1 to "
            f"{_MOST_AT_ONCE}."
        )
    at_once = None if parallel == "auto" else int(parallel)
    if at_once != 1 and (started := allocation()):
        raise Refusal(
            f"the ranks that {started.starter} has started enter each job together. Leave "
            "hydra.launcher.parallel out, or start the sweep as one process."
        )
    return at_once


def _run(launcher: Any, at_once: int | None, entries: list[Planned]) -> None:
    # Ranks that run this side by side must enter every job together.
    to_run = entries if allocation() else unfinished(entries)
    warm_up([entry.job for entry in to_run])
    placed = [(entry, place(entry.job.config)) for entry in to_run]  # or refused, on this machine
    check_targets(to_run)
    for entry in to_run:
        entry.reserve()
    if skipped := sum(entry.was_finished for entry in entries):
        done = "are there already" if entries[0].job.rung else "have already finished"
        terminal.say(f"{skipped} of {len(entries)} jobs {done}")
    if at_once == 1:
        _run_in_turn(launcher, to_run)
    elif to_run:
        Parallel(launcher, placed, at_once).run()


def _run_in_turn(launcher: Any, to_run: list[Planned]) -> None:
    for number, entry in enumerate(to_run, 1):
        if not is_follower():
            terminal.say(f"\njob {number} of {len(to_run)}: {entry.job.folder.name}", "bold")
        composed = entry.composition.config()
        if error := run_composed(composed, launcher.hydra_context, launcher.task_function):
            if allocation():
                raise error  # the other ranks cannot be brought back in step
            print(describe(error), file=sys.stderr)
