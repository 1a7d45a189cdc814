"""What SLURM's own commands say about partitions and jobs."""

import getpass
import re
import shutil
import subprocess

from app.errors import Refusal, suggest


def require_slurm() -> None:
    for program in ("sbatch", "srun", "squeue", "sinfo"):
        if not shutil.which(program):
            raise Refusal(
                f"hydra/launcher=slurm needs `{program}`, which is not on the PATH. Submit from "
                "a login node, or leave the launcher out to run the sweep here."
            )


def gpus_a_node(partition: str | None) -> int:
    """The fewest GPUs on a node that has any, in the given or the default partition."""
    gpus: dict[str, list[int]] = {}
    default = []
    for line in _ask("sinfo", "--noheader", "--all", "--Node", "--format=%P|%G"):
        name, _, resources = line.partition("|")
        count = sum(int(n) for n in re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", resources))
        gpus.setdefault(name.removesuffix("*"), []).append(count)
        if name.endswith("*"):
            default = [name.removesuffix("*")]
    chosen = partition.split(",") if partition else default
    for name in set(chosen) - gpus.keys():
        raise Refusal(f"this cluster has no partition '{name}'. {suggest(name, gpus)}")
    return min((count for name in chosen for count in gpus[name] if count), default=0)


def active_jobs() -> dict[str, str]:
    """The state of each of this user's jobs that has not ended. Needs no accounting database."""
    lines = _ask(
        "squeue", "--noheader", "--all", "--array", f"--user={getpass.getuser()}", "--format=%i %T"
    )
    return {job: state.lower() for job, state in map(str.split, lines)}


def _ask(*command: str) -> list[str]:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Refusal(f"{command[0]} failed: {done.stderr.strip()}. Is the cluster up?")
    return done.stdout.splitlines()
