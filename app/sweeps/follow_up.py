"""Submits the small job that SLURM starts once a sweep's jobs have ended, for wait=false."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from app import terminal
from app.core.system.files import write_json
from app.errors import Refusal
from app.runs.states import FOLLOW_UP, follow_up_note
from app.sweeps.planning import PlannedJob
from app.sweeps.slurm_queue import Queue, QueuedJob, cancel_jobs, notes_of
from app.sweeps.slurm_submitting import submit

# The launcher's settings and sbatch's options that ask for what only training needs.
_OF_TRAINING = re.compile(
    r"(n?tasks|nodes|cpus|gpus|gres|mem|exclusive|time|signal|hold|dependency|array|srun_args).*"
)
_MINUTES = 15


def follow_up_settings(launcher: Any) -> dict[str, Any]:
    """Return the launcher's settings for a job of one CPU, with hydra.launcher.follow_up added."""
    own = launcher.follow_up or {}
    if not isinstance(own, Mapping):
        raise Refusal("hydra.launcher.follow_up takes sbatch's options, as in {partition:cpu}.")
    replaced = {key.replace("-", "_") for key in own}

    def kept(options: dict[str, Any]) -> dict[str, Any]:
        names = {key: key.replace("-", "_") for key in options}
        left_out = {k for k, name in names.items() if _OF_TRAINING.match(name) or name in replaced}
        return {key: value for key, value in options.items() if key not in left_out}

    settings = kept(launcher.params)
    extra = {"time": _MINUTES} | kept(settings["additional_parameters"]) | dict(own)
    return settings | {
        "name": f"{launcher.params['name']}-follow-up",
        "additional_parameters": extra,
    }


def other_follow_up(sweep: Path, queue: Queue) -> QueuedJob | None:
    """Return the sweep's follow-up job if it is queued or running, and is not this process."""
    job = queue.active_job(sweep, follow_up_note(sweep))
    return job if job and job.id != os.environ.get("SLURM_JOB_ID") else None


def submit_follow_up(
    task: Callable[[], None], launcher: Any, under_way: list[PlannedJob], has_more_rounds: bool
) -> None:
    """Have SLURM run `task` after these jobs, in place of the sweep's earlier follow-up job."""
    root: Path = launcher.task_function.sweep_folder
    queue = Queue()
    jobs = [queue.last_job(entry.job.folder, entry.folder.job_info()) for entry in under_way]
    does = "submits the next rung, or names the winner" if has_more_rounds else "writes the report"
    try:
        if None in jobs:
            raise Refusal("some of the jobs are running outside SLURM.")
        # An array's id stands for all its tasks, and a job that is requeued has not ended.
        arrays = sorted({job.id.partition("_")[0] for job in jobs if job})
        settings = follow_up_settings(launcher)
        settings["additional_parameters"]["dependency"] = f"afterany:{':'.join(arrays)}"
        submitted = submit([task], settings)
    except Refusal as error:
        raise Refusal(
            f"the sweep's jobs are under way, but not the follow-up job that {does}: {error}\n"
            "Give that job other options, as in hydra.launcher.follow_up={partition:cpu}, or "
            "repeat the command when the jobs have ended."
        ) from None
    if before := other_follow_up(root, queue):
        cancel_jobs([before])
    (note,) = notes_of(submitted, [root], Path(settings["submitit_folder"]).absolute())
    write_json(root / FOLLOW_UP, note)
    terminal.say(f"Job {note['slurm_job']} will follow them, and {does}.")
