"""Ask SLURM's own commands about partitions and nodes."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from app.errors import Refusal, suggest
from app.launch.slurm_job import fields_of

# These say which cluster to talk to and how, whatever the job.
_SITE_VARIABLE_SUFFIXES = ("_CONF", "_CONF_SERVER", "_CLUSTERS", "_JWT", "_EXPORT_ENV")


@dataclass(frozen=True)
class Node:
    """The GPUs, CPUs and memory of a node that are available to jobs."""

    gpus: dict[str, int]  # by type, which may be ""
    cpus: int
    megabytes: int
    threads_per_core: int = 1


def require_slurm() -> None:
    for program in ("sbatch", "srun", "squeue", "scontrol"):
        if not shutil.which(program):
            raise Refusal(
                f"hydra/launcher=slurm needs `{program}`, which is not on the PATH. Submit from "
                "a login node, or leave the launcher out to run the sweep here."
            )


def gpu_nodes(partition: str | None) -> list[Node]:
    """Return the nodes with GPUs in the comma-separated partitions, or in the default one."""
    known = {fields["PartitionName"]: fields for fields in _show("partition")}
    default = [name for name, fields in known.items() if fields["Default"] == "YES"]
    chosen = partition.split(",") if partition else default
    if unknown := set(chosen) - known.keys():
        name = min(unknown)
        raise Refusal(f"this cluster has no partition '{name}'. {suggest(name, known)}")
    site = fields_of(re.sub(r" +=  ?", "=", "\n".join(output_of("scontrol", "show", "config"))))
    nodes = [
        _node(fields, site, known[name])
        for fields in _show("node")
        for name in chosen
        if name in fields.get("Partitions", "").split(",")
    ]
    return [node for node in nodes if node.gpus]


@contextmanager
def outside_any_allocation() -> Iterator[None]:
    """Hide the environment variables of the SLURM job that this process runs in, if any.

    sbatch would pass them on to the new job, whose srun would obey them.
    """
    hidden = {}
    if "SLURM_JOB_ID" in os.environ:
        for name in list(os.environ):
            is_from_slurm = name.startswith(("SLURM_", "SLURMD_", "SRUN_"))
            if is_from_slurm and not name.endswith(_SITE_VARIABLE_SUFFIXES):
                hidden[name] = os.environ.pop(name)
    try:
        yield
    finally:
        os.environ.update(hidden)


def _node(fields: dict[str, str], site: dict[str, str], partition: dict[str, str]) -> Node:
    """Build a `Node` from what scontrol shows of the node, the cluster and the partition."""
    gpus: dict[str, int] = {}
    for kind, count in re.findall(r"\bgpu(?::([^:,(]+))?:(\d+)(?=[,(]|$)", fields["Gres"]):
        gpus[kind] = gpus.get(kind, 0) + int(count)
    # A site may keep cores and memory for the system, and limit what a job asks for.
    limits = {
        name: int(value) for name, value in [*site.items(), *partition.items()] if value.isdecimal()
    }
    cpus = int(fields.get("CPUEfctv", fields["CPUTot"]))
    cpus = min(cpus, limits.get("MaxCPUsPerNode", cpus))
    memory = int(fields["RealMemory"]) - int(fields.get("MemSpecLimit", 0))
    memory_limit = limits.get("MaxMemPerNode") or limits.get("MaxMemPerCPU", 0) * cpus or memory
    return Node(gpus, cpus, min(memory, memory_limit), int(fields["ThreadsPerCore"]))


def _show(kind: str) -> list[dict[str, str]]:
    return [fields_of(line) for line in output_of("scontrol", "--all", "--oneliner", "show", kind)]


def output_of(*command: str, most_seconds: float | None = None) -> list[str]:
    """Return the lines that one of SLURM's commands prints, or raise a `Refusal` if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=most_seconds)
    except subprocess.TimeoutExpired:
        raise Refusal(
            f"{command[0]} did not answer in {most_seconds} s. Is the cluster up?"
        ) from None
    except FileNotFoundError:
        raise Refusal(f"{command[0]} is not on the PATH. Use a login node.") from None
    if done.returncode:
        raise Refusal(f"{command[0]} failed: {done.stderr.strip()}. Is the cluster up?")
    return done.stdout.splitlines()
