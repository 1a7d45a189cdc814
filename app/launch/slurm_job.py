"""Asks SLURM, through scontrol, about the job that this process runs in, and requeues that job."""

import os
import re
import signal
import socket
import subprocess

import psutil

from app.config.schema import Config
from app.core.system.signals import signals_held
from app.errors import Refusal
from app.launch.devices import choose_placement

GPUS_ASKED = "SAMERUN_GPUS_ASKED"  # the SLURM launcher sets this variable in its jobs
MAX_REQUEUES = 3  # after a fault that is likely to happen again, such as a hang
_DEFAULT_SIGNAL_DELAY = 60  # the seconds that sbatch uses if --signal gives none
_SECONDS_TO_ANSWER = 30


def requeue() -> bool:
    """Put this batch job, or array task, back in the queue, and tell whether that worked.

    SLURM then sends SIGTERM to the job's processes. A job that was cancelled stays cancelled.
    """
    # A process with a terminal belongs to a user who attached to the job and would lose the shell.
    if psutil.Process().terminal():
        return False
    before = _job_fields()
    if before.get("BatchFlag") != "1" or before["JobState"] != "RUNNING":
        return False
    # Without `Incomplete`, this would revive a job that was cancelled a moment ago. With it,
    # scontrol succeeds even if it does nothing, so the count of restarts has to tell.
    _scontrol("requeue", "Incomplete", _job_id())
    return int(_job_fields().get("Restarts", 0)) > int(before["Restarts"])


def is_preempted(most_seconds: float = _SECONDS_TO_ANSWER) -> bool | None:
    """Tell whether this job is in its grace time after pre-emption, or None if SLURM is silent.

    The signal alone does not tell, because `scancel` sends the same one.
    """
    if not (job := _job_fields(most_seconds)):
        return None
    return job.get("JobState") == "RUNNING" and job.get("PreemptTime", "None") != "None"


def will_requeue_after(signal_number: int) -> bool:
    """Tell whether SLURM waits for this job to stop after that signal, and will run it again."""
    if signal_number == signal.SIGUSR2 and "SLURM_JOB_ID" in os.environ:
        return True
    # The job still has to save, so do not wait long for a busy controller.
    return bool(is_preempted(most_seconds=2))


def is_ending() -> bool:
    """Tell whether this job has already been cancelled or requeued."""
    return _job_fields().get("JobState", "RUNNING") != "RUNNING"


def warning_seconds() -> int | None:
    """Return the fewest seconds between a warning signal and this job's end, if that is known."""
    job = _job_fields()
    if not job:
        return None
    grace = fields_of(_scontrol("show", "partition", job["Partition"])).get("GraceTime", 0)
    # SLURM shows a job's --signal nowhere but in its script.
    script = _scontrol("write", "batch_script", _job_id(), "-")
    delays = re.findall(r"^#SBATCH\s[^#\n]*--signal[= ][^@\s]+(?:@(\d+))?", script, re.MULTILINE)
    delay = (delays[-1] or _DEFAULT_SIGNAL_DELAY) if delays else 0
    return min((int(seconds) for seconds in (grace, delay) if int(seconds)), default=None)


def require_granted_gpus(config: Config) -> None:
    """Refuse to run if this SLURM job should have GPUs and torch sees none.

    Otherwise accelerator=auto would train on the CPUs of a node whose GPUs are out of order.
    """
    env = os.environ
    # SLURM never leaves this empty, so the user has hidden the GPUs on purpose.
    are_hidden = env.get("CUDA_VISIBLE_DEVICES") == ""
    count = env.get(GPUS_ASKED, "0" if are_hidden else env.get("SLURM_GPUS_ON_NODE", "0"))
    if count != "0" and config.accelerator != "cpu" and not choose_placement(config).gpus:
        raise Refusal(
            f"this SLURM job asked for {count} of the GPUs on {socket.gethostname()}, but torch "
            "sees none. Check that node's driver and the build of torch, or set accelerator=cpu."
        )


def fields_of(record: str) -> dict[str, str]:
    """Parse the `Name=value` fields that `scontrol show` prints.

    A name's first value counts, because free text, which may look like a field, comes later.
    """
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", record)))


def _job_fields(most_seconds: float = _SECONDS_TO_ANSWER) -> dict[str, str]:
    """Return the fields of `scontrol show job` for this job, or none if there is no answer."""
    if not _job_id():
        return {}
    return fields_of(_scontrol("show", "job", _job_id(), most_seconds=most_seconds))


def _job_id() -> str:
    """Return the id by which scontrol knows this job or array task, or "" outside SLURM."""
    env = os.environ
    # One task of an array has the array's own id, which would name all of them.
    if env.get("SLURM_JOB_ID") == env.get("SLURM_ARRAY_JOB_ID", ""):
        return f"{env['SLURM_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID", "")


def _scontrol(*words: str, most_seconds: float = _SECONDS_TO_ANSWER) -> str:
    """Run scontrol and return its output, or "" if it is missing, fails or takes too long."""
    try:
        # SLURM signals every process of the job, which would include scontrol.
        with signals_held():
            return subprocess.check_output(
                ["scontrol", "--all", *words],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                errors="replace",
                timeout=most_seconds,
            )
    except (OSError, subprocess.SubprocessError):
        return ""
