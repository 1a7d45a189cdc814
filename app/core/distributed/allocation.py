"""Detecting ranks that torchrun, srun or submitit's local executor has started."""

import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from app.errors import Refusal


@dataclass(frozen=True)
class Allocation:
    """Says what has started the ranks, how many there are, and which one this process is."""

    starter: str
    ranks_per_node: int
    nodes: int
    rank: int = 0
    local_rank: int = 0
    # Where rank 0 listens for the others. torchrun has a store of its own.
    address: tuple[str, int] | None = None


def allocation() -> Allocation | None:
    """Read this process's allocation from the environment.

    Return None for a lone process, which starts the ranks that it needs by itself.
    """
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= env.keys():
        world, local = int(env["WORLD_SIZE"]), int(env["LOCAL_WORLD_SIZE"])
        nodes = int(env.get("GROUP_WORLD_SIZE", world // local))
        _require_even(world == local * nodes, "--nproc-per-node")
        return Allocation("torchrun", local, nodes, int(env["RANK"]), int(env["LOCAL_RANK"]))
    if int(env.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
        rank, tasks = int(env["SUBMITIT_LOCAL_GLOBALID"]), int(env["SUBMITIT_LOCAL_NTASKS"])
        address = _address("127.0.0.1", env["SUBMITIT_LOCAL_JOB_ID"])
        return Allocation("submitit", tasks, 1, rank, rank, address)
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and _runs_on_every_task():
        world, nodes = int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"])
        _require_even("," not in env["SLURM_STEP_TASKS_PER_NODE"], "--ntasks-per-node")
        first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        step = ".".join(
            env.get(f"SLURM_{key}", "") for key in ("JOB_ID", "STEP_ID", "RESTART_COUNT")
        )
        address = _address(first_node if nodes > 1 else "127.0.0.1", step)
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return Allocation("SLURM", world // nodes, nodes, rank, local_rank, address)
    return None


def is_follower() -> bool:
    """Tell whether this process was started as a rank other than rank 0."""
    try:
        started = allocation()
    except Refusal:
        return False
    return started is not None and started.rank > 0


def _runs_on_every_task() -> bool:
    """Tell whether srun runs this command on every task of the step that the environment names.

    That is not so in `srun --pty bash`, nor in a batch script that has inherited its variables.
    SLURM_PTY_PORT is set in both, but also in the real steps that they start. Only a real step's
    task has a pipe from srun as its stdin: the shell has its terminal, and the script /dev/null.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return True
    source = Path(f"/proc/{os.environ.get('SLURM_TASK_PID')}/fd/0")
    return os.access(source, os.F_OK) and source.is_fifo()


def _address(host: str, job: str) -> tuple[str, int]:
    """Return the host and the port at which rank 0 listens."""
    # Every task works out the same port, below those that the kernel hands out.
    port = int(os.environ.get("MASTER_PORT", 20000 + zlib.crc32(job.encode()) % 10000))
    if host != "127.0.0.1":
        host = os.environ.get("MASTER_ADDR", host)
    return host, port


def _require_even(is_even: bool, flag: str) -> None:
    if not is_even:
        raise Refusal(f"the nodes have different numbers of ranks. Give them all the same {flag}.")
