"""hydra/launcher=slurm: submit what is left of a sweep."""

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
from app.errors import Refusal
from app.launch.imports import refuse_definitions
from app.launch.slurm_job import GPUS_ASKED
from app.runner import Runner, exit_with
from app.runs.attempt import is_live, locked
from app.sweeps import cluster
from app.sweeps.following import follow
from app.sweeps.freezing import frozen_code
from app.sweeps.planning import (
    Planned,
    Sweep,
    check_targets,
    planning,
    run_composed,
    unfinished,
)
from app.sweeps.resources import Shape, Share, request, shape_of, share_of, stated


@contextmanager
def open_sweep(launcher: Any, jobs: Sequence[Sequence[str]], first: int) -> Iterator[Sweep]:
    cluster.require_slurm()
    runner: Runner = launcher.task_function
    settings = launcher.params
    share = share_of(cluster.gpu_nodes(stated(settings).get("partition")), settings)
    with ExitStack() as claim, ExitStack() as code:
        planned = claim.enter_context(planning(launcher, jobs, first))

        def run(entries: list[Planned]) -> None:
            with claim:  # given up while the jobs run, so that another command can follow them too
                claim.enter_context(locked(cast(Path, runner.sweep_folder)))
                arrays = _arrays_to_submit(entries, share, settings)
                if arrays and not runner.submitted_code:  # one copy for all of a sweeper's rounds
                    code.enter_context(frozen_code(runner, [e.job for e in unfinished(planned)]))
                for shape, array in arrays.items():
                    _submit(launcher, shape, share, array)
            follow([*unfinished(entries), *_leaving(entries)], runner)

        yield Sweep(planned, run)


def _arrays_to_submit(
    entries: list[Planned], share: Share, settings: dict[str, Any]
) -> dict[Shape, list[Planned]]:
    left, active = unfinished(entries), cluster.active_jobs()
    new = [entry for entry in left if not _is_under_way(entry, active)]
    arrays: dict[Shape, list[Planned]] = {}
    for entry in new:
        shape = shape_of(entry.job.config, share.gpus_a_node, settings)
        arrays.setdefault(shape, []).append(entry)
    for entry in new:
        refuse_definitions(entry.job.config, "a job on another machine")
    check_targets(new)
    if len(new) < len(entries):
        done = "are there already" if entries[0].job.rung else "have already finished"
        terminal.say(
            f"of {len(entries)} jobs, {len(entries) - len(left)} {done} and "
            f"{len(left) - len(new)} are queued or running"
        )
    return arrays


class _Task(submitit.helpers.Checkpointable):
    """What runs on a node. It carries its finished config, so later edits do not reach it."""

    def __init__(self, launcher: Any, entry: Planned, gpus: int) -> None:
        # Not its job, which holds what the config takes from the environment: this is pickled.
        self._composed, self._runner = entry.composition.config(), launcher.task_function
        self._hydra_context, self._hydra_state = launcher.hydra_context, Singleton.get_state()
        self._gpus = gpus
        self._has_own_cpus = bool(
            launcher.params["cpus_per_task"] or launcher.params["cpus_per_gpu"]
        )

    def __call__(self) -> None:
        Singleton.set_state(self._hydra_state)
        setup_globals()
        if self._gpus:
            os.environ[GPUS_ASKED] = str(self._gpus)
        if not self._has_own_cpus:
            # The other CPUs are the workers'. Threads that followed their number would change bits.
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        if error := run_composed(self._composed, self._hydra_context, self._runner):
            exit_with(error)


def _leaving(entries: list[Planned]) -> list[Planned]:
    """Jobs that have just paused. While SLURM lists them, they would pass for the next round's."""
    paused = [entry for entry in entries if entry.was_finished and entry.job.rung]
    active = cluster.active_jobs() if paused else {}
    return [entry for entry in paused if _is_under_way(entry, active)]


def _is_under_way(entry: Planned, active: dict[str, str]) -> bool:
    if entry.folder.ticket().get("slurm_job") not in active and not is_live(entry.job.folder):
        return False
    if experiment_of(entry.folder.config()) != experiment_of(entry.job.portable):
        raise Refusal(
            f"{entry.job.folder} belongs to a queued or running job of another experiment. "
            "Choose another name."
        )
    return True


def _submit(launcher: Any, shape: Shape, share: Share, entries: list[Planned]) -> None:
    asked = request(shape, [entry.job.config for entry in entries], launcher.params, share)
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
    tasks = [_Task(launcher, entry, shape.gpus_a_node) for entry in entries]
    general = {field.name for field in fields(BaseQueueConf)}
    try:
        executor.update_parameters(
            **{key if key in general else f"slurm_{key}": value for key, value in asked.items()}
        )
        # submitit would print sbatch's complaint as well as raise it.
        with redirect_stderr(io.StringIO()) as remarks, cluster.outside_any_allocation():
            submitted = executor.submit_array(tasks)
    except (FailedJobError, ValueError) as error:
        reason = str(error).partition("Valid parameters")[0].replace("sbatch: error: ", "")
        reason = ". ".join(reason.strip().splitlines())
        raise Refusal(f"SLURM did not take the jobs: {reason}. Check hydra.launcher.") from None
    sys.stderr.write(remarks.getvalue())
    for entry, job in zip(entries, submitted, strict=True):
        entry.folder.update_ticket(slurm_job=job.job_id, slurm_log=str(job.paths.stderr))

    devices = f"{shape.gpus_a_node} GPUs" if shape.gpus_a_node else "no GPU"
    terminal.say(
        f"submitted {len(entries)} to SLURM, each with {shape.nodes} nodes × {shape.tasks_a_node} "
        f"tasks × {asked['cpus_per_task'] or 'its'} CPUs, {devices} a node",
        "bold",
    )
    terminal.say(f"  asked for {_resources_in(submitted[0].paths.submission_file)}")
    for entry, job in zip(entries, submitted, strict=True):
        terminal.say(f"  job {job.job_id}: {terminal.short(entry.job.folder)}")
    terminal.say(
        f"SLURM's logs are in {terminal.short(logs)}, and each job's run.log in its folder."
    )


def _resources_in(script: Path) -> str:
    names = "partition|nodes|ntasks|cpus|gpus|gres|mem|exclusive|time"
    return " ".join(re.findall(rf"^#SBATCH (--(?:{names}).*)", script.read_text(), re.MULTILINE))
