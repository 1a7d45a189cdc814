"""Copy the user's code, so that a queued job runs it as it was when the job was submitted."""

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
    """Store one copy of the code for all these jobs, and point the runner at it in this block.

    A runner that is pickled in the block runs its job from that copy.
    """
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
