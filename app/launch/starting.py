"""Starts the ranks of a job, and runs a function on each of them.

The ranks are handed the finished config. A launcher that repeats the command line in each rank
would repeat a whole sweep there.
"""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, TypeVar, cast

from app.config.checks import requested_ranks
from app.config.job import Job
from app.config.schema import Config
from app.core.distributed.allocation import Allocation, allocation
from app.core.distributed.placement import Placement
from app.core.distributed.ranks import Ranks
from app.core.system import signals
from app.errors import Failure, Refusal, describe
from app.launch import portable
from app.launch.devices import choose_placement
from app.launch.gpus import driver_offers_gpus
from app.launch.imports import import_user_code, pickled_definitions
from app.launch.processes import exit_error, set_environment, start_fork_server, start_process
from app.launch.stopping import Stop, catching_signals
from app.launch.streams import surviving_closed_output

if TYPE_CHECKING:
    from app.core.distributed.base import Runtime

T = TypeVar("T")
Work = Callable[["Runtime", Stop], T]


def started_ranks(config: Config) -> Ranks:
    """Return the ranks that srun or torchrun started for this command, or this process alone."""
    set_environment()
    _spare_cores_for_workers([config])
    started = allocation()
    if started is None:
        return Ranks()
    if config.portable:
        portable.check_processor()
    from app.core.distributed.process_group import ProcessGroup

    if started.starter == "torchrun":
        signals.exit_with_parent()
    return ProcessGroup(choose_placement(config), started)


def launch(work: Work[T], job: Job, stop: Stop) -> T:
    """Run `work` on every rank of the job, and return rank 0's result.

    It runs in this process if srun or torchrun has started the ranks, or under strategy=none unless
    the job is isolated or needs portable kernels. Otherwise this process starts the ranks and waits
    for them.
    """
    prestart_fork_server([job])
    config, placement = job.config, choose_placement(job.config)
    needs_other_kernels = _needs_other_kernels(config)
    is_alone = placement.strategy == "none" and not (job.isolated or needs_other_kernels)
    if allocation() or is_alone:
        return _run_in_this_process(work, config, placement, started_ranks(config), stop)
    # A fork server starts each later job's ranks in a moment, but is unproven with CUDA.
    spawns = bool(placement.gpus) or needs_other_kernels
    if not spawns:
        start_fork_server(placement.backend == "fabric")
    ranks: dict[Connection, BaseProcess] = {}
    definitions = pickled_definitions(config)
    # Ranks meet through a file, as torch's TCP store would listen on every interface.
    with tempfile.TemporaryDirectory(prefix="samerun-") as rendezvous:
        try:
            with portable.for_new_processes() if needs_other_kernels else nullcontext():
                shared = (work, job, definitions, placement, dict(os.environ), rendezvous)
                for rank in range(placement.world_size):
                    reports, writer = multiprocessing.Pipe(duplex=False)
                    arguments, name = (*shared, rank, writer), f"rank {rank}"
                    ranks[reports] = start_process(_rank_main, arguments, name, spawns)
                    writer.close()
            result: T = _supervise(ranks, stop)
            return result
        finally:
            for process in ranks.values():
                process.kill()
            for reports, process in ranks.items():
                process.join()
                reports.close()


def _needs_other_kernels(config: Config) -> bool:
    return config.portable and not portable.is_in_effect()


def prestart_fork_server(jobs: list[Job]) -> None:
    """Start the fork server early if these jobs may need it.

    The server then imports torch at the same time as this process does.
    """
    _spare_cores_for_workers([job.config for job in jobs])
    if allocation():
        return
    # Ranks on GPUs are spawned, and would leave the server unused.
    on_cpu = ("cpu",) if driver_offers_gpus() else ("cpu", "auto")
    likely = [job for job in jobs if job.config.accelerator in on_cpu]
    likely = [job for job in likely if not _needs_other_kernels(job.config)]
    has_ranks = any(_has_several_ranks(job.config) for job in likely)
    if has_ranks or any(job.isolated for job in likely):
        start_fork_server(has_ranks or any(job.config.is_lightning() for job in likely))


def _has_several_ranks(config: Config) -> bool:
    return config.strategy.name in ("ddp", "fsdp") or (requested_ranks(config) or 1) > 1


def _spare_cores_for_workers(configs: list[Config]) -> None:
    """Make torch's idle threads sleep, or they would spin on the cores that data workers need.

    This must come before torch is imported, which is when the setting is read.
    """
    if any(config.dataloader.num_workers or config.mode == "tune" for config in configs):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def _supervise(ranks: dict[Connection, BaseProcess], stop: Stop) -> Any:
    """Wait for all ranks and return rank 0's result, or raise as soon as one fails or dies.

    `ranks` maps the pipe on which each rank reports to its process. A stop signal is forwarded to
    the ranks.
    """
    results: dict[Connection, Any] = {}
    signal_forwarded = False
    while pending := [reports for reports in ranks if reports not in results]:
        if stop.signal and not signal_forwarded:
            signal_forwarded = True
            # Always send SIGTERM. A rank that also got the terminal's SIGINT would take another
            # SIGINT for a second Ctrl-C.
            for reports in pending:
                ranks[reports].terminate()
        wait(pending, timeout=0.1)
        for reports in pending:
            with suppress(EOFError):  # the rank has died, which its sentinel shows below
                if reports.poll():
                    results[reports] = reports.recv()
        errors = [result for result in results.values() if isinstance(result, BaseException)]
        # A dead rank makes the others fail too, and then it is the cause to report.
        silent = [ranks[reports] for reports in pending if reports not in results]
        ended = wait([rank.sentinel for rank in silent], timeout=0.3 if errors else 0)
        for rank in silent:
            if rank.sentinel in ended:
                raise exit_error(rank)
        if errors:
            raise errors[0]
    return results[next(iter(ranks))]


def _rank_main(
    work: Work[Any],
    job: Job,
    definitions: bytes,
    placement: Placement,
    environment: dict[str, str],
    rendezvous: str,
    rank: int,
    reports: Connection,
) -> None:
    """Run `work` in a rank that `launch` started, and send its result or error to `reports`."""
    signals.exit_with_parent()
    launcher = cast(int, cast(BaseProcess, multiprocessing.parent_process()).pid)
    os.environ.clear()  # a fork server still has the environment of the sweep's first job
    os.environ.update(environment)
    with catching_signals(announce=False) as stop, surviving_closed_output():
        signals.release_signals()
        try:
            ranks = Ranks()
            if placement.strategy != "none":
                from app.core.distributed.process_group import ProcessGroup

                own = Allocation("samerun", placement.world_size, 1, rank, local_rank=rank)
                ranks = ProcessGroup(placement, own, f"{rendezvous}/store")
            ranks.started_by = tuple({launcher, os.getppid()})
            import_user_code(job, definitions)
            outcome = _run_in_this_process(work, job.config, placement, ranks, stop)
        except (Refusal, KeyboardInterrupt) as error:
            outcome = error
        except Exception as error:
            outcome = Failure(describe(error))
        sys.stdout.flush()
        reports.send(outcome)
        # Wait to be killed. Leaving would break the other ranks' connections with new errors.
        while True:
            signal.pause()


def _run_in_this_process(
    work: Work[T], config: Config, placement: Placement, ranks: Ranks, stop: Stop
) -> T:
    with rank_runtime(config, placement, ranks, stop) as runtime:
        return work(runtime, stop)


@contextmanager
def rank_runtime(
    config: Config, placement: Placement, ranks: Ranks, stop: Stop
) -> Iterator["Runtime"]:
    """Set torch's switches for the block, and yield this rank's runtime."""
    from app.core.distributed.base import runtime_class
    from app.core.system.memory import release_memory
    from app.launch.numerics import numerics

    options = config.runtime_options()
    # Lightning is imported here, before the switches that its import might change are set.
    make_runtime = runtime_class(placement, options)
    ranks.note_outcome(has_failed=False)
    gc.freeze()  # garbage collection then skips the million objects that the imports made
    try:
        with numerics(config, placement):
            runtime = make_runtime(placement, ranks, options)
            if placement.gpus and config.cudnn_mode() != config.cudnn.name:
                runtime.notices.add("exact=true implies cudnn=deterministic")
            stop.act_at_once()  # a signal interrupts the work until there is something to save
            yield runtime
    except Exception:
        ranks.note_outcome(has_failed=True)
        raise
    finally:
        stop.is_immediate = False
        release_memory()  # this also flushes the user's files before a rank is killed
        gc.unfreeze()
