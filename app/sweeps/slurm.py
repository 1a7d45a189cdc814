"""The launcher for hydra/launcher=slurm, which submits a sweep's unfinished jobs.

It then waits for them or, with hydra.launcher.wait=false, leaves the rest to a follow-up job.
"""

import copy
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from app import terminal
from app.config.job import Rung
from app.config.kinds import experiment_of
from app.errors import Failure, Refusal
from app.launch.imports import refuse_definitions
from app.runner import Runner, exit_with
from app.runs.attempt import is_locked, locked
from app.runs.cancelling import clear_request, was_cancelled
from app.sweeps import cluster
from app.sweeps.batch_script import check_script_text
from app.sweeps.composing import Composition
from app.sweeps.follow_up import follow_up_settings, other_follow_up, submit_follow_up
from app.sweeps.planning import (
    PlannedJob,
    Steering,
    Sweep,
    announce_skipped,
    check_targets,
    frozen_code,
    plan_sweep,
    unfinished,
)
from app.sweeps.slurm_queue import Queue
from app.sweeps.slurm_resources import JobShape, sbatch_options, shape_of, share_of
from app.sweeps.slurm_submitting import OnANode, submit_array
from app.sweeps.slurm_waiting import wait_for_jobs
from app.terminal import counted

# How often a job has been run to a rung, by the rung and the job's folder.
Launches = Counter[tuple[Rung | None, Path]]
_SECONDS_TO_WAIT_FOR_THE_LOCK = 120


class _LeftRunning(Exception):
    """Leaves the sweeper, once its jobs are submitted and nothing is to wait for them."""


@contextmanager
def open_sweep(
    launcher: Any,
    compositions: Iterable[Composition],
    steering: Steering | None,
    earlier: Launches | None = None,
) -> Iterator[Sweep]:
    """Plan the jobs, and yield a `Sweep` that runs them on SLURM.

    A follow-up job calls `steering` from its start again. The `earlier` launches are those of the
    command and the follow-up jobs before it, which it does not repeat.
    """
    check_script_text(launcher.params)
    check_script_text(follow_up_settings(launcher))
    cluster.require_slurm()
    with ExitStack() as sweep_lock, ExitStack() as code:
        slurm = _SlurmSweep(launcher, steering, earlier or Launches(), sweep_lock, code)
        slurm.planned = sweep_lock.enter_context(plan_sweep(launcher, compositions))
        if earlier is None:
            clear_request(slurm.root)
        try:
            yield Sweep(slurm.planned, slurm.run, _was_killed)
        except _LeftRunning:
            slurm.runner.is_left_running = True


class _SlurmSweep:
    """Submits the jobs that a sweeper asks for, round by round."""

    planned: list[PlannedJob]

    def __init__(
        self,
        launcher: Any,
        steering: Steering | None,
        earlier: Launches,
        sweep_lock: ExitStack,
        code: ExitStack,
    ) -> None:
        self._launcher, self._steering = launcher, steering
        self.runner: Runner = launcher.task_function
        self._earlier, self._launches = earlier, Launches()
        self._sweep_lock, self._code = sweep_lock, code
        partition = sbatch_options(launcher.params).get("partition")
        self._share = share_of(cluster.gpu_nodes(partition), launcher.params)

    @property
    def root(self) -> Path:
        return cast(Path, self.runner.sweep_folder)

    def run(self, entries: list[PlannedJob]) -> None:
        if was_cancelled(self.root):  # between two rounds, when it had no job to stop
            raise Failure(f"error: {self.root} has been cancelled. Repeat the command to go on.")
        # The lock is released once the jobs are submitted, so that another command can wait for
        # them too.
        with self._sweep_lock:
            self._sweep_lock.enter_context(locked(self.root))
            queue = Queue()
            submitted = self._submit(entries, queue)
            # A job that has paused at its rung, but has not yet ended, must be waited for too. The
            # next round would take it for one that it need not submit.
            candidates = [entry for entry in entries if entry.job.rung or not entry.was_finished]
            new = {entry.job.folder for entry in submitted}
            under_way = [e for e in candidates if e.job.folder in new or _is_under_way(e, queue)]
            if under_way and not self._launcher.wait:
                self._leave(under_way, has_submitted=bool(submitted))
        wait_for_jobs(under_way, self.runner)

    def _submit(self, entries: list[PlannedJob], queue: Queue) -> list[PlannedJob]:
        """Check and submit the jobs that are not finished, queued or running, and return them."""
        left = unfinished(entries)
        idle = [entry for entry in left if not _is_under_way(entry, queue)]
        self._launches.update((entry.job.rung, entry.job.folder) for entry in left)
        due = self._launches - self._earlier
        new = [entry for entry in idle if (entry.job.rung, entry.job.folder) in due]
        arrays: dict[JobShape, list[PlannedJob]] = {}
        for entry in new:
            shape = shape_of(entry.job.config, self._share.gpus_per_node, self._launcher.params)
            arrays.setdefault(shape, []).append(entry)
            refuse_definitions(entry.job.config, "a job on another machine")
        if new and not self.runner.submitted_code:
            check_targets(new)
            # One copy of the code serves all of a sweeper's rounds.
            self._code.enter_context(frozen_code(self.runner, unfinished(self.planned)))
        announce_skipped(entries)
        if under_way := len(left) - len(idle):
            terminal.say(
                f"already queued or running: {under_way} of {counted(len(entries), 'job')}"
            )
        for shape, array in arrays.items():
            submit_array(self._launcher, shape, self._share, array)
        return new

    def _leave(self, under_way: list[PlannedJob], has_submitted: bool) -> None:
        compositions = [entry.composition for entry in self.planned]
        launches = self._launches | self._earlier
        task = _FollowUp(self._launcher, compositions, self._steering, launches)
        # Only the earlier follow-up job has the code that the queued jobs were submitted with.
        if has_submitted or not other_follow_up(self.root, Queue()):
            submit_follow_up(task, self._launcher, under_way, has_more_rounds=bool(self._steering))
        folder = shlex.quote(terminal.short_path(self.root))
        terminal.say(f"You can log out. To see the jobs: python -m app status {folder}")
        raise _LeftRunning


class _FollowUp(OnANode):
    """Does what the command would have done after its wait: submits the next rung, or reports."""

    def __init__(
        self,
        launcher: Any,
        compositions: list[Composition],
        steering: Steering | None,
        launches: Launches,
    ) -> None:
        super().__init__()
        # The sweeper adds to the runner's lists again.
        self._launcher = copy.copy(launcher)
        self._launcher.task_function = runner = copy.copy(launcher.task_function)
        runner.folders, runner.finished = [], []
        self._steering, self._launches = steering, launches
        self._compositions = compositions if steering else []

    def __call__(self) -> None:
        super().__call__()
        runner: Runner = self._launcher.task_function
        root = cast(Path, runner.sweep_folder)
        deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_THE_LOCK
        while is_locked(root) and time.monotonic() < deadline:  # as the command is repeated
            time.sleep(1)
        try:
            if self._steering and not was_cancelled(root):
                arguments = self._compositions, self._steering, self._launches
                with open_sweep(self._launcher, *arguments) as sweep:
                    self._steering(sweep, runner)
            runner.conclude_sweep()
        except Exception as error:
            exit_with(error)


def _is_under_way(entry: PlannedJob, queue: Queue) -> bool:
    """Return whether the job is queued or running. Refuse if another experiment is in its place."""
    folder = entry.job.folder
    if not queue.active_job(folder, entry.folder.job_info()) and not is_locked(folder):
        return False
    if experiment_of(entry.folder.config()) != experiment_of(entry.job.portable):
        raise Refusal(
            f"{folder} belongs to a queued or running job of another experiment. "
            "Choose another name."
        )
    return True


def _was_killed(entry: PlannedJob) -> bool:
    job = Queue().last_job(entry.job.folder, entry.folder.job_info())
    return not was_cancelled(entry.job.folder) and not (job and job.state == "cancelled")
