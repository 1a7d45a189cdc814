"""The launcher for hydra/launcher=slurm, which submits a sweep's unfinished jobs and waits."""

import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import submitit
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit.core.utils import FailedJobError

from app import terminal
from app.config.kinds import experiment_of
from app.config.own_package import ForNewProcess
from app.errors import Refusal
from app.launch.imports import refuse_definitions
from app.launch.slurm_job import GPUS_ASKED
from app.runner import Runner, exit_with
from app.runs.attempt import is_locked, locked
from app.sweeps import cluster
from app.sweeps.batch_script import check_script_text
from app.sweeps.planning import (
    PlannedJob,
    Sweep,
    announce_skipped,
    check_targets,
    counted,
    frozen_code,
    plan_sweep,
    run_composed,
    unfinished,
)
from app.sweeps.slurm_resources import (
    JobShape,
    PerGpuShare,
    sbatch_options,
    sbatch_settings,
    shape_of,
    share_of,
)
from app.sweeps.slurm_waiting import wait_for_jobs

_RESOURCE_OPTION = re.compile(
    r"^#SBATCH (--(?:partition|nodes|ntasks|cpus|gpus|gres|mem|exclusive|time).*)", re.MULTILINE
)


@contextmanager
def open_sweep(launcher: Any, jobs: Sequence[Sequence[str]], first: int) -> Iterator[Sweep]:
    """Plan the jobs, and yield a `Sweep` that runs them on SLURM."""
    check_script_text(launcher.params)
    cluster.require_slurm()
    runner: Runner = launcher.task_function
    settings = launcher.params
    share = share_of(cluster.gpu_nodes(sbatch_options(settings).get("partition")), settings)
    with ExitStack() as sweep_lock, ExitStack() as code:
        planned = sweep_lock.enter_context(plan_sweep(launcher, jobs, first))

        def run(entries: list[PlannedJob]) -> None:
            # The lock is released once the jobs are submitted, so that another command can wait
            # for them too.
            with sweep_lock:
                sweep_lock.enter_context(locked(cast(Path, runner.sweep_folder)))
                arrays = _arrays_to_submit(entries, share, settings)
                # One copy of the code serves all of a sweeper's rounds.
                if arrays and not runner.submitted_code:
                    code.enter_context(frozen_code(runner, unfinished(planned)))
                for shape, array in arrays.items():
                    _submit(launcher, shape, share, array)
            wait_for_jobs([*unfinished(entries), *_paused_but_still_listed(entries)], runner)

        yield Sweep(planned, run)


def _arrays_to_submit(
    entries: list[PlannedJob], share: PerGpuShare, settings: dict[str, Any]
) -> dict[JobShape, list[PlannedJob]]:
    """Check the jobs that are not yet finished, queued or running, and group them by shape."""
    left, active = unfinished(entries), cluster.active_jobs()
    new = [entry for entry in left if not _is_under_way(entry, active)]
    arrays: dict[JobShape, list[PlannedJob]] = {}
    for entry in new:
        shape = shape_of(entry.job.config, share.gpus_per_node, settings)
        arrays.setdefault(shape, []).append(entry)
        refuse_definitions(entry.job.config, "a job on another machine")
    check_targets(new)
    announce_skipped(entries)
    if under_way := len(left) - len(new):
        terminal.say(f"{under_way} of {len(entries)} jobs are already queued or running")
    return arrays


class _Task(submitit.helpers.Checkpointable):
    """The callable that submitit pickles and runs on a node.

    It carries the composed config, so later edits to the config files do not reach the job.
    """

    def __init__(self, launcher: Any, entry: PlannedJob, gpus: int) -> None:
        # Keep the config and not the `Job`, whose values from the environment would be pickled.
        self._composed, self._runner = entry.composition.config(), launcher.task_function
        self._hydra_context, self._hydra_state = launcher.hydra_context, Singleton.get_state()
        self._gpus = gpus
        self._has_own_cpus = bool(
            launcher.params["cpus_per_task"] or launcher.params["cpus_per_gpu"]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Have the node find samerun's `app`, also when submitit pickles this again to requeue."""
        return ForNewProcess(object.__new__), (_Task,), vars(self)

    def __call__(self) -> None:
        Singleton.set_state(self._hydra_state)
        setup_globals()
        if self._gpus:
            os.environ[GPUS_ASKED] = str(self._gpus)
        if not self._has_own_cpus:
            # The other CPUs are for the loader's workers. A thread count that depended on the
            # number of CPUs would change rounding.
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        if error := run_composed(self._composed, self._hydra_context, self._runner):
            exit_with(error)


def _paused_but_still_listed(entries: list[PlannedJob]) -> list[PlannedJob]:
    """Return the jobs that have paused at their rung, but have not yet ended.

    They must be waited for, or the next round would take them for jobs that it need not submit.
    """
    paused = [entry for entry in entries if entry.was_finished and entry.job.rung]
    active = cluster.active_jobs() if paused else {}
    return [entry for entry in paused if _is_under_way(entry, active)]


def _is_under_way(entry: PlannedJob, active: dict[str, str]) -> bool:
    """Return whether the job is queued or running. Refuse if another experiment is in its place."""
    if entry.folder.job_info().get("slurm_job") not in active and not is_locked(entry.job.folder):
        return False
    if experiment_of(entry.folder.config()) != experiment_of(entry.job.portable):
        raise Refusal(
            f"{entry.job.folder} belongs to a queued or running job of another experiment. "
            "Choose another name."
        )
    return True


def _submit(launcher: Any, shape: JobShape, share: PerGpuShare, entries: list[PlannedJob]) -> None:
    """Submit the jobs as one job array, and note each one's SLURM ID in its folder."""
    asked = sbatch_settings(shape, [entry.job.config for entry in entries], launcher.params, share)
    logs = Path(asked.pop("submitit_folder")).absolute()
    executor = submitit.AutoExecutor(
        logs, cluster="slurm", slurm_max_num_timeout=asked.pop("max_num_timeout")
    )
    # Ranks that wait in NCCL would not notice that another has died.
    asked["srun_args"] = ["--kill-on-bad-exit", *(asked.get("srun_args") or [])]
    # Some sites turn requeueing off for jobs that do not ask for it.
    asked["additional_parameters"] = {"requeue": True} | asked["additional_parameters"]
    if asked["cpus_per_task"]:
        # Since SLURM 22.05, srun does not inherit this from the job.
        asked["srun_args"].append(f"--cpus-per-task={asked['cpus_per_task']}")
    for entry in entries:
        entry.reserve()
    tasks = [_Task(launcher, entry, shape.gpus_per_node) for entry in entries]
    general = {field.name for field in fields(BaseQueueConf)}
    try:
        executor.update_parameters(
            **{key if key in general else f"slurm_{key}": value for key, value in asked.items()}
        )
        # submitit would print sbatch's complaint as well as raise it.
        with redirect_stderr(io.StringIO()) as sbatch_stderr, cluster.outside_any_allocation():
            submitted = executor.submit_array(tasks)
    except (FailedJobError, ValueError) as error:
        reason = str(error).partition("Valid parameters")[0].replace("sbatch: error: ", "")
        reason = ". ".join(reason.strip().splitlines())
        raise Refusal(f"SLURM did not take the jobs: {reason}. Check hydra.launcher.") from None
    sys.stderr.write(sbatch_stderr.getvalue())
    for entry, job in zip(entries, submitted, strict=True):
        entry.folder.update_job_info(slurm_job=job.job_id, slurm_log=str(job.paths.stderr))

    jobs, nodes = counted(len(entries), "job"), counted(shape.nodes, "node")
    per_node = f"{counted(shape.tasks_per_node, 'task')} and {counted(shape.gpus_per_node, 'GPU')}"
    terminal.say(f"submitted {jobs} to SLURM, each on {nodes} with {per_node} per node", "bold")
    script = submitted[0].paths.submission_file.read_text()
    terminal.say(f"  asked for {' '.join(_RESOURCE_OPTION.findall(script))}")
    for entry, job in zip(entries, submitted, strict=True):
        terminal.say(f"  job {job.job_id}: {terminal.short_path(entry.job.folder)}")
    terminal.say(
        f"SLURM's logs are in {terminal.short_path(logs)}, and each job's run.log in its folder."
    )
