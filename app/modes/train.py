"""mode=train starts a run or continues it. A run that has already ended is left as it is."""

import shlex
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app import terminal
from app.config.command import quoted
from app.config.job import Job, step_of
from app.core.checkpoint.folders import checksums
from app.core.distributed.ranks import Ranks
from app.core.system.machine import cores_per_rank
from app.errors import Failure
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.continuing import Start, find_start
from app.runs.folder import RunFolder, read_config
from app.runs.provenance.recording import (
    changed_initial_weights,
    changed_since,
    describe_stale_start,
)
from app.runs.summary import advise_on_cores, advise_on_workers
from app.scripts.running import train_script

if TYPE_CHECKING:
    from app.core.distributed.base import Runtime


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    folder = RunFolder(job.folder)
    start = find_start_together(job, ranks)
    if start is not None:
        train = _train_script if job.config.script else _train
        result = launch(partial(train, job, start), job, stop)
        if ranks.is_main:
            terminal.copy_to(folder.log)  # rank 0 may have been another process
            if result["status"] == "interrupted" and stop.signal not in (0, result["signal"]):
                # The ranks were stopped with SIGTERM, so store the signal that really arrived.
                result = folder.update_result(signal=stop.signal)
        return result
    return leave_as_it_is(job, ranks)


def leave_as_it_is(job: Job, ranks: Ranks) -> dict[str, Any]:
    """Say that the job's run has already ended, and return its result."""
    folder = RunFolder(job.folder)
    if ranks.is_main:
        terminal.notice(
            f"this run has already {folder.result()['status']}, and is left as it is; to train "
            "again, choose another name"
        )
        if changes := changed_since(job):
            terminal.notice(
                f"this run was made with {changes}; to train with the current files, choose "
                "another name"
            )
        stored = job.config.is_lightning() and read_config(job.folder / "portable.yaml")
        if stored and stored.callbacks != job.portable.callbacks:
            terminal.notice("it was made with other callbacks; to use these, choose another name")
        if file := changed_initial_weights(job):
            terminal.notice(describe_stale_start(file))
    return ranks.broadcast(folder.result())


def find_start_together(job: Job, ranks: Ranks) -> Start | None:
    """Return where training starts, or None if the run has ended. Every rank must call this.

    Rank 0 decides, and all ranks share the work of checksumming a checkpoint's files.
    """

    def shared_checksums(paths: list[Path]) -> list[str | None]:
        own = paths[ranks.rank :: ranks.size]
        found = ranks.gather(dict(zip(own, checksums(own), strict=True)))
        if not found:  # only rank 0 receives them
            return []
        return [found[n % ranks.size][path] for n, path in enumerate(paths)]

    if ranks.is_main:
        start = find_start(job, lambda paths: shared_checksums(ranks.broadcast(paths)))
        return ranks.broadcast(start)
    # Rank 0 broadcasts lists of files to checksum, and at last its decision.
    message: Start | list[Path] | None = None
    while isinstance(message := ranks.broadcast(message), list):
        shared_checksums(message)
    return message


def _train_script(job: Job, start: Start, runtime: "Runtime", stop: Stop) -> dict[str, Any]:
    from app.scripts.loop import ScriptLoop

    return train_script(job, partial(ScriptLoop, job, start, runtime, stop))


def _train(job: Job, start: Start, runtime: "Runtime", stop: Stop) -> dict[str, Any]:
    # These import torch, which is not needed to report a run that has already finished.
    from app.assembly import open_data, open_trainer
    from app.runs.monitoring.trackers import Trackers
    from app.training.bad_steps import NotFinite
    from app.training.model.wrapped import WrappedModel

    with (
        open_data(job, runtime, stop, start) as loaders,
        closing(Trackers(job, runtime)) as trackers,
    ):
        model = WrappedModel(loaders, runtime, job.folder, trackers)
        if job.rung:  # a halving sweep pauses the run there, to compare it with the others
            pausing = replace(job.config.train, stop_at=step_of(job.rung, loaders.total_steps))
            job = replace(job, config=replace(job.config, train=pausing))
        with open_trainer(job, start, model, loaders, stop) as trainer:
            try:
                result = trainer.fit()
            except NotFinite as error:
                command = _replay_command(job, error.step)
                raise Failure(f"{error}\nTo examine that step: {command}") from None
        # An IterableDataset is read without workers.
        if runtime.ranks.is_main and not loaders.splits.is_iterable:
            advise_on_workers(result, job, loaders.epochs.batch_size)
            advise_on_cores(result, job, loaders.epochs.batch_size, cores_per_rank(1))
    return result


def _replay_command(job: Job, step: int) -> str:
    words = [
        "mode=replay",
        f"resume={quoted(terminal.short_path(job.folder))}",
        f"replay.step={step}",
    ]
    if job.config.code == "stored":
        words.append("code=stored")
    return f"python -m app {shlex.join(words)}"
