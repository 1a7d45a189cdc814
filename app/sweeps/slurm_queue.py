"""Asks squeue about the jobs that samerun has submitted, and cancels them.

SLURM uses an id again after a restart, or once it has counted to its limit. So a job is known by
its id together with its batch script, whose name submitit makes unique.
"""

import getpass
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from app.sweeps.cluster import output_of

_ENDED = {"boot_fail", "cancelled", "completed", "deadline", "failed", "node_fail"}
_ENDED |= {"out_of_memory", "preempted", "timeout"}


class QueuedJob(NamedTuple):
    """A job as squeue lists it."""

    id: str
    state: str  # in lower case, such as "pending"
    reason: str  # why it is in that state, such as "Resources", or ""
    script: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


class Queue:
    """This user's jobs at one moment, with those that have ended in the last few minutes.

    It uses squeue, once, and so works on clusters without an accounting database.
    """

    def __init__(self, most_seconds: float | None = None) -> None:
        flags = ["--noheader", "--all", "--array", "--states=all", f"--user={getpass.getuser()}"]
        self._jobs: dict[str, QueuedJob] = {}
        for line in output_of("squeue", *flags, "--format=%i|%T|%r|%o", most_seconds=most_seconds):
            with suppress(ValueError):  # another job's command may span lines
                id, state, reason, script = line.split("|", 3)
                self._jobs[id] = QueuedJob(id, state.lower(), reason.removeprefix("None"), script)

    def last_job(self, folder: Path, noted: dict[str, Any]) -> QueuedJob | None:
        """Return the job that was last submitted for a folder, given what `notes_of` gave then."""
        job = self._jobs.get(noted.get("slurm_job", ""))
        if job is None:
            return None
        if "slurm_script" not in noted:  # an earlier release has submitted it
            is_ours = Path(noted.get("slurm_log", "")).is_relative_to(Path(job.script).parent)
            return job if is_ours else None
        with suppress(OSError):  # a copy of the folder has the same note
            if Path(job.script).name == noted["slurm_script"] and folder.samefile(
                noted["slurm_folder"]
            ):
                return job
        return None

    def active_job(self, folder: Path, noted: dict[str, Any]) -> QueuedJob | None:
        job = self.last_job(folder, noted)
        return None if job is None or job.has_ended else job


def notes_of(submitted: list[Any], folders: list[Path], logs: Path) -> list[dict[str, Any]]:
    """Return what to store for each of submitit's jobs of one submission, to find it again."""
    from submitit.core.utils import JobPaths

    # sbatch was given a temporary file, which is now a link to the script.
    script = submitted[0].paths.submission_file.resolve()
    links = JobPaths.get_first_id_independent_folder(logs).glob(".submission_file_*")
    own = [link for link in links if link.resolve() == script]
    newest = max(own, key=lambda link: link.lstat().st_mtime, default=None)
    shared = {"slurm_script": newest.name} if newest else {}
    return [
        {"slurm_job": job.job_id, "slurm_log": str(job.paths.stderr), "slurm_folder": str(folder)}
        | shared
        for job, folder in zip(submitted, folders, strict=True)
    ]


def cancel_jobs(jobs: list[QueuedJob]) -> None:
    if jobs:
        output_of("scancel", "--quiet", *(job.id for job in jobs))
