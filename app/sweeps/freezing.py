"""A job that waits in a queue runs the code as it was when it was submitted."""

from collections.abc import Iterator
from contextlib import contextmanager

from app import terminal
from app.config.job import Job
from app.runner import Runner
from app.runs.provenance.code_copies import Sources
from app.runs.provenance.recording import keep_code
from app.runs.provenance.snapshot import TOO_LARGE
from app.runs.provenance.user_code import named_modules, sources_of


@contextmanager
def frozen_code(runner: Runner, jobs: list[Job]) -> Iterator[None]:
    """A runner that is pickled within takes one copy along, for all these jobs."""
    current = {frozenset(named_modules(job.config)): job for job in jobs if not job.stored_code}
    sources: Sources = {}
    for job in current.values():
        sources |= sources_of(job, has_run=True)
    if current:
        runner.submitted_code = keep_code(next(iter(current.values())), sources)
        if runner.submitted_code is None:
            terminal.notice(f"{TOO_LARGE}, so each job runs what the files hold when it starts")
    try:
        yield
    finally:
        runner.submitted_code = None
