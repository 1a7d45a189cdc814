"""Submits a sweep's jobs to SLURM through submitit."""

import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import fields
from pathlib import Path
from typing import Any

import submitit
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit.core.utils import FailedJobError

from app import terminal
from app.config.own_package import ForNewProcess
from app.errors import Refusal
from app.launch.slurm_job import GPUS_ASKED
from app.runner import exit_with
from app.sweeps import cluster
from app.sweeps.planning import PlannedJob, run_composed
from app.sweeps.slurm_queue import notes_of
from app.sweeps.slurm_resources import JobShape, PerGpuShare, sbatch_settings
from app.terminal import counted

_RESOURCE_OPTION = re.compile(
    r"^#SBATCH (--(?:partition|nodes|ntasks|cpus|gpus|gres|mem|exclusive|time).*)", re.MULTILINE
)


class OnANode(submitit.helpers.Checkpointable):
    """The base of what submitit pickles and calls on a node. It brings Hydra's state along."""

    def __init__(self) -> None:
        self._hydra_state = Singleton.get_state()

    def __reduce__(self) -> tuple[Any, ...]:
        """Have the node find samerun's `app`, also when submitit pickles this again to requeue."""
        return ForNewProcess(object.__new__), (type(self),), vars(self)

    def __call__(self) -> None:
        Singleton.set_state(self._hydra_state)
        setup_globals()


class _Task(OnANode):
    """Runs one job. It has the composed config, so later edits to the files do not reach it."""

    def __init__(self, launcher: Any, entry: PlannedJob, gpus: int) -> None:
        super().__init__()
        # Keep the config and not the `Job`, whose values from the environment would be pickled.
        self._composed, self._runner = entry.composition.config(), launcher.task_function
        self._hydra_context, self._gpus = launcher.hydra_context, gpus
        self._has_own_cpus = bool(
            launcher.params["cpus_per_task"] or launcher.params["cpus_per_gpu"]
        )

    def __call__(self) -> None:
        super().__call__()
        if self._gpus:
            os.environ[GPUS_ASKED] = str(self._gpus)
        if not self._has_own_cpus:
            # The other CPUs are for the loader's workers. A thread count that depended on the
            # number of CPUs would change rounding.
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        if error := run_composed(self._composed, self._hydra_context, self._runner):
            exit_with(error)


def submit_array(
    launcher: Any, shape: JobShape, share: PerGpuShare, entries: list[PlannedJob]
) -> None:
    """Submit the jobs as one job array, and note each one's SLURM ID in its folder."""
    asked = sbatch_settings(shape, [entry.job.config for entry in entries], launcher.params, share)
    # Ranks that wait in NCCL would not notice that another has died.
    asked["srun_args"] = ["--kill-on-bad-exit", *(asked.get("srun_args") or [])]
    if asked["cpus_per_task"]:
        # Since SLURM 22.05, srun does not inherit this from the job.
        asked["srun_args"].append(f"--cpus-per-task={asked['cpus_per_task']}")
    for entry in entries:
        entry.reserve()
    tasks = [_Task(launcher, entry, shape.gpus_per_node) for entry in entries]
    submitted, logs = submit(tasks, asked), Path(asked["submitit_folder"]).absolute()
    notes = notes_of(submitted, [entry.job.folder for entry in entries], logs)
    for entry, note in zip(entries, notes, strict=True):
        entry.folder.update_job_info(**note, has_left_queue=False)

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


def submit(tasks: Sequence[Callable[[], None]], settings: dict[str, Any]) -> list[Any]:
    """Submit a job for each task, with the launcher's `settings`, and return submitit's jobs."""
    asked = dict(settings)
    executor = submitit.AutoExecutor(
        Path(asked.pop("submitit_folder")).absolute(),
        cluster="slurm",
        slurm_max_num_timeout=asked.pop("max_num_timeout"),
    )
    # Some sites turn requeueing off for jobs that do not ask for it.
    asked["additional_parameters"] = {"requeue": True} | asked["additional_parameters"]
    general = {field.name for field in fields(BaseQueueConf)}
    try:
        executor.update_parameters(
            **{key if key in general else f"slurm_{key}": value for key, value in asked.items()}
        )
        # submitit would print sbatch's complaint as well as raise it.
        with redirect_stderr(io.StringIO()) as sbatch_stderr, cluster.outside_any_allocation():
            submitted: list[Any] = executor.submit_array(tasks)
    except (FailedJobError, ValueError) as error:
        reason = str(error).partition("Valid parameters")[0].replace("sbatch: error: ", "")
        reason = ". ".join(reason.strip().splitlines())
        raise Refusal(f"SLURM did not take the jobs: {reason}. Check hydra.launcher.") from None
    sys.stderr.write(sbatch_stderr.getvalue())
    return submitted
