"""Starts a child process, such as a rank or a parallel job, and tells why one has died."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import psutil

from app.config.own_package import ForNewProcess
from app.core.system import signals
from app.errors import Failure

# torch reads these once, so they are set before its first use, and alike for every job.
_ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # lets cuBLAS be deterministic
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # DDP warns whenever it finds no unused parameters
    "KINETO_LOG_LEVEL": "6",  # the profiler announces each start and stop
}
# The fork server imports these once, so that the ranks that it forks do not have to.
_PRELOADED = ["hydra.utils", "rich.progress", "torch._dynamo", "torch.utils.tensorboard"]
_PRELOADED_FOR_FABRIC = ["torch.distributed.fsdp", "lightning.fabric"]


def start_process(target: Any, arguments: Any, name: str, spawns: bool) -> BaseProcess:
    """Start a process that runs `target(*arguments)`, from the fork server unless it `spawns`.

    The signals that stop a run are blocked in that process until it calls `release_signals`.
    """
    context: Any = multiprocessing.get_context("spawn" if spawns else "forkserver")
    if multiprocessing.get_start_method() not in multiprocessing.get_all_start_methods():
        # joblib's workers have their own start method, which a rank would inherit and not know.
        multiprocessing.set_start_method("spawn", force=True)
    process: BaseProcess = context.Process(target=ForNewProcess(target), args=arguments, name=name)
    _start_resource_tracker()
    with signals.signals_held(), _without_main_script():
        process.start()
    return process


@contextmanager
def _without_main_script() -> Iterator[None]:
    """Hide the main script from multiprocessing while a process is started.

    multiprocessing would run the script again in each rank, and with it any call of samerun.run.
    """
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def start_fork_server(with_fabric: bool) -> None:
    """Start multiprocessing's fork server with torch preloaded, unless it is already running."""
    multiprocessing.set_forkserver_preload(
        _PRELOADED + (_PRELOADED_FOR_FABRIC if with_fabric else [])
    )
    set_environment()
    _start_resource_tracker()
    others = psutil.Process().children()
    # The server keeps the signals blocked, so one sent to the process group does not kill it.
    with signals.signals_held():
        forkserver.ensure_running()
    for server in set(psutil.Process().children()) - set(others):
        atexit.register(_kill_and_wait, server)  # or it would linger while it unloads torch


def _start_resource_tracker() -> None:
    """Start multiprocessing's resource tracker ahead of the process that needs it.

    Starting the tracker unblocks some signals, so that must not happen in the `signals_held` block
    that starts the other process.
    """
    with signals.signals_held():
        resource_tracker.ensure_running()


def set_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def _kill_and_wait(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()
        process.wait()


def exit_error(rank: BaseProcess) -> Failure:
    """Return the error for a process that ended without a report, from its exit code."""
    rank.join()
    code = rank.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    hint = (
        " The system does that when it runs out of memory. Try a lower "
        "dataloader.micro_batch_size or dataloader.num_workers."
        if code == -signal.SIGKILL
        else ""
    )
    return Failure(f"error: {rank.name} {how}.{hint}")
