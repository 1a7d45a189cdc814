"""The default launcher: one job after another, whatever becomes of the one before."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from app import terminal
from app.errors import describe
from app.runner import Runner
from app.runtime.allocation import allocation, is_follower
from app.runtime.launch import warm_up
from app.runtime.placement import place
from app.sweeps.planning import Planned, Sweep, check_targets, planning, run_composed, unfinished


@contextmanager
def open_sweep(launcher: Any, jobs: Sequence[Sequence[str]], first: int) -> Iterator[Sweep]:
    runner: Runner = launcher.task_function
    # Then nothing leaks from job to job, and one that crashes its process takes no other along.
    runner.isolate_jobs = True
    with planning(launcher, jobs, first) as planned:
        yield Sweep(planned, partial(_run, launcher))


def _run(launcher: Any, entries: list[Planned]) -> None:
    # Ranks that run this side by side must enter every job together.
    to_run = entries if allocation() else unfinished(entries)
    warm_up([entry.job for entry in to_run])
    for entry in to_run:
        place(entry.job.config)  # refuses what this machine cannot run
    check_targets(to_run)
    for entry in to_run:
        entry.reserve()
    if skipped := sum(entry.was_finished for entry in entries):
        terminal.say(f"{skipped} of {len(entries)} jobs have already finished")
    for number, entry in enumerate(to_run, 1):
        if not is_follower():
            terminal.say(f"\njob {number} of {len(to_run)}: {entry.job.folder.name}", "bold")
        composed = entry.composition.config()
        if error := run_composed(composed, launcher.hydra_context, launcher.task_function):
            if allocation():
                raise error  # the other ranks cannot be brought back in step
            print(describe(error), file=sys.stderr)
