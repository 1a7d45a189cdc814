"""Compose and check all the jobs of a sweep, and give them folders, before the first one starts."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, run_job
from omegaconf import DictConfig, OmegaConf

from app import terminal
from app.config.job import Job, Rung, step_in_run
from app.core.distributed.allocation import is_follower
from app.errors import Failure, Refusal
from app.launch.imports import import_targets
from app.runner import Runner
from app.runs.attempt import locked
from app.runs.cancelling import clear_request, was_cancelled
from app.runs.continuing import holds_work, is_finished
from app.runs.folder import RunFolder
from app.runs.provenance.code_copies import TOO_LARGE, Sources
from app.runs.provenance.origin import Origin
from app.runs.provenance.recording import changed_initial_weights, changed_since, keep_code
from app.runs.provenance.stored_code import import_from
from app.runs.provenance.user_code import named_modules, note_job, sources_of
from app.runs.summary import objective_of
from app.sweeps.composing import Composition, compose_jobs
from app.sweeps.job_folders import find_folders
from app.terminal import counted


@dataclass
class PlannedJob:
    """A checked job of a sweep, with the composition that its Hydra config is made from."""

    composition: Composition
    job: Job
    was_finished: bool = False  # at the time when it was planned

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.job.folder)

    def has_finished(self) -> bool:
        """Return whether the job has by now reached its rung or its end.

        A shorter run that finished in the same folder does not count.
        """
        if self.job.rung and (result := self.folder.result()).get("status") == "paused":
            step = step_in_run(self.job.rung, result)
            return step is not None and bool(result["step"] >= step)
        if self.job.config.mode == "train":
            return self.was_finished or is_finished(self.job)
        return self.folder.result().get("status") == "finished"

    def until(self, rung: Rung | None) -> "PlannedJob":
        """Return the same job, set to pause at `rung`, or to run to its end if that is None."""
        entry = PlannedJob(self.composition, replace(self.job, rung=rung))
        return replace(entry, was_finished=entry.has_finished())

    def reserve(self) -> None:
        """Make a job that has yet to start visible to reports and to a repeat of its sweep."""
        self.job.folder.mkdir(parents=True, exist_ok=True)
        clear_request(self.job.folder)
        if not holds_work(self.folder):
            self.folder.write_configs(self.job)
        swept = sorted({*self.folder.job_info().get("swept", []), *self.composition.swept_keys()})
        self.folder.update_job_info(overrides=self.job.overrides, swept=swept)


@dataclass(frozen=True)
class Sweep:
    """The planned jobs and a way to run them, which samerun's launchers give to a sweeper."""

    planned: list[PlannedJob]
    # Runs those of the given jobs that have not finished, and returns when all have ended. Under
    # hydra.launcher.wait=false, it leaves the launcher's block instead.
    run: Callable[[list[PlannedJob]], None]
    # Tells whether a job that has ended without a word was killed, and not cancelled.
    was_killed: Callable[[PlannedJob], bool] = lambda _: False


# What a sweeper does with its planned jobs. A job on SLURM may call it again, to go on with them.
Steering = Callable[[Sweep, Runner], None]


def is_cancelled_alone(job: Job, runner: Runner) -> bool:
    """Tell whether `cancel` has stopped this job, and the rest of its sweep is to go on."""
    return was_cancelled(job.folder) and not was_cancelled(runner.sweep_folder or job.folder)


def run_composed(composed: DictConfig, hydra_context: Any, runner: Runner) -> Exception | None:
    """Run a job in this process, and return its error."""
    returned = run_job(runner, composed, "hydra.sweep.dir", "hydra.sweep.subdir", hydra_context)
    return runner.last_error if returned.status == JobStatus.FAILED else None


@contextmanager
def plan_sweep(launcher: Any, compositions: Iterable[Composition]) -> Iterator[list[PlannedJob]]:
    """Yield the planned jobs, with the sweep's folder locked so no other command claims them."""
    runner: Runner = launcher.task_function
    root = Path(launcher.config.hydra.sweep.dir).absolute()
    planned = checked_jobs(launcher, compositions)
    if RunFolder(root).has_begun():
        raise Refusal(f"{root} holds a single run. Choose another name for the sweep.")
    root.mkdir(parents=True, exist_ok=True)
    try:
        with locked(root):
            paths = find_folders([(e.job, e.composition.swept_keys()) for e in planned], root)
            for index, path in enumerate(paths):
                if path != planned[index].job.folder:
                    moved = replace(planned[index].composition, subdir=str(path.relative_to(root)))
                    planned[index] = _plan(moved, runner, root)
            for entry in planned:
                entry.was_finished = is_finished(entry.job)
            _warn_of_stale_jobs(planned)
            runner.sweep_folder = root
            yield planned
    finally:
        with suppress(OSError):
            root.rmdir()  # still empty if the sweep was refused


def _warn_of_stale_jobs(planned: list[PlannedJob]) -> None:
    """Print a notice about stored jobs whose code, data or initial weights have changed."""
    if is_follower():
        return
    stale: Counter[tuple[bool, str]] = Counter()
    known: dict[str, str | None] = {}  # most jobs were made from the same files
    other_starts = Counter(filter(None, (changed_initial_weights(entry.job) for entry in planned)))
    for file, count in other_starts.items():
        terminal.notice(
            f"{file} has changed since {counted(count, 'job')} started from it; to start from the "
            "current weights, use another name"
        )
    for entry in planned:
        job = entry.job
        if (entry.was_finished or not job.stored_code) and (origin := Origin.read(job.folder)):
            files = origin.data.files, origin.data.shards, origin.data.shard_times
            made_from = repr([origin.code, origin.paths, files, job.definitions])
            if made_from not in known:
                known[made_from] = changed_since(job)
            if changed := known[made_from]:
                stale[entry.was_finished, changed] += 1
    for (is_done, changes), count in stale.items():
        if is_done:
            jobs, advice = "finished", "to train with the current files, use another name"
        else:
            jobs = "unfinished"
            advice = "the current files are used from here on, unless you add code=stored"
        verb = "was" if count == 1 else "were"
        terminal.notice(f"{count} of the {jobs} jobs {verb} made with {changes}; {advice}")


def unfinished(planned: list[PlannedJob]) -> list[PlannedJob]:
    """Return the jobs that had not finished, each once, since a sweeper may propose a job twice."""
    return list({entry.job.folder: entry for entry in planned if not entry.was_finished}.values())


def announce_skipped(entries: list[PlannedJob]) -> None:
    if skipped := sum(entry.was_finished for entry in entries):
        done = "reached this rung" if entries[0].job.rung else "finished"
        terminal.say(f"{skipped} of {len(entries)} jobs have already {done}")


@contextmanager
def frozen_code(runner: Runner, entries: list[PlannedJob]) -> Iterator[None]:
    """Store one copy of the user's code for jobs that will wait in a queue.

    A runner that is pickled in this block runs its job from that copy.
    """
    jobs = [entry.job for entry in entries if not entry.job.stored_code]
    distinct = list(
        {(frozenset(named_modules(job.config)), job.config.script): job for job in jobs}.values()
    )
    sources: Sources = {}
    for job in distinct:
        sources |= sources_of(job, has_run=True)
    if distinct:
        configs = [file for job in jobs for file in job.config_files]
        runner.submitted_code = keep_code(replace(distinct[0], config_files=configs), sources)
        if runner.submitted_code is None:
            terminal.notice(f"{TOO_LARGE}, so your edits will affect jobs that are still queued")
    try:
        yield
    finally:
        runner.submitted_code = None


def check_targets(entries: list[PlannedJob]) -> None:
    """Refuse a `_target_` that does not exist.

    An error that the user's own code raises on import is left for the job to report.
    """
    # `note_job` keeps the modules imported here from being recorded as another job's code.
    distinct = {(note_job(entry.job), entry.job.stored_code): entry.job for entry in entries}
    for job in distinct.values():
        import_path = list(sys.path)
        import_from(job.stored_code)
        with suppress(Failure):
            import_targets(job.config, job.workdir)
        sys.path[:] = import_path  # ranks inherit it, and the user's files could hide a library


def run_all(launcher: Any, jobs: Sequence[Sequence[str]], first: int = 0) -> list[PlannedJob]:
    """Run every job to its end with one of samerun's launchers, and return the planned jobs."""
    runner: Runner = launcher.task_function
    with launcher.open(jobs, first) as sweep:
        planned: list[PlannedJob] = sweep.planned
        sweep.run(planned)
    runner.finished += [entry.has_finished() for entry in planned]
    runner.folders += [entry.job.folder for entry in planned]
    return planned


def job_return(entry: PlannedJob) -> JobReturn:
    """Build the `JobReturn` that Hydra's sweepers expect, from the job's folder."""
    finished, composed = entry.has_finished(), entry.composition.config()
    composed.hydra.runtime.output_dir = str(entry.job.folder)
    returned = JobReturn(
        overrides=entry.job.overrides,
        cfg=composed,
        working_dir=str(entry.job.folder),
        status=JobStatus.COMPLETED if finished else JobStatus.FAILED,
    )
    error = Failure(f"error: {entry.job.folder} did not finish.")
    returned.return_value = objective_of(entry.folder.result()) if finished else error
    return returned


def compose_all(
    plugin: Any, jobs: Sequence[Sequence[str]], first: int = 0
) -> Iterator[Composition]:
    """Compose the jobs of a sweeper or a launcher from their overrides."""
    return compose_jobs(plugin.hydra_context.config_loader, plugin.config, jobs, first)


def checked_jobs(plugin: Any, compositions: Iterable[Composition]) -> list[PlannedJob]:
    """Check the jobs of a sweeper or a launcher, without looking for their folders."""
    root = Path(plugin.config.hydra.sweep.dir).absolute()
    return [_plan(composition, plugin.task_function, root) for composition in compositions]


def _plan(composition: Composition, runner: Runner, root: Path) -> PlannedJob:
    whole, task = composition.borrow()
    previous = HydraConfig.instance().cfg
    # ${hydra:...} in the config reads this attribute. The public set_config() would make a costly
    # copy, and would make the shared template's `hydra` key read-only.
    HydraConfig.instance().cfg = whole  # type: ignore[assignment]
    try:
        whole.hydra.runtime.output_dir = str(root / str(whole.hydra.sweep.subdir))
        # Keep the resolvers' cached values, so that a folder named after the time is found again.
        return PlannedJob(
            replace(composition, resolver_cache=OmegaConf.get_cache(whole)), runner.job(task)
        )
    finally:
        HydraConfig.instance().cfg = previous
