"""mode=train."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app import terminal
from app.config.command import quoted
from app.config.job import Job, step_of
from app.core.checkpoint.folders import checksums
from app.core.distributed.ranks import Ranks
from app.errors import Failure
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.continuing import Start, find_start
from app.runs.folder import RunFolder
from app.runs.provenance.recording import changed_since

if TYPE_CHECKING:
    from app.core.distributed.base import Runtime


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    folder = RunFolder(job.folder)
    start = _find_start_together(job, ranks)
    if start is not None:
        result = launch(partial(_train, job, start), job, stop)
        if ranks.is_main:
            terminal.copy_to(folder.log)  # rank 0 may have been another process
            if result["status"] == "interrupted" and stop.signal not in (0, result["signal"]):
                result = folder.update_result(signal=stop.signal)  # ranks are told by SIGTERM
        return result
    if ranks.is_main:
        terminal.notice(f"this run has already {folder.result()['status']}, and is left as it is")
        if changes := changed_since(job):
            terminal.notice(f"it was made with {changes}; to train with today's, use another name")
    return ranks.broadcast(folder.result())


def _find_start_together(job: Job, ranks: Ranks) -> Start | None:
    """Rank 0 decides, and all share the work of checking a checkpoint's files."""

    def of_all_ranks(paths: list[Path]) -> list[str | None]:
        own = paths[ranks.rank :: ranks.size]
        found = ranks.gather(dict(zip(own, checksums(own), strict=True)))
        return [found[n % ranks.size][path] for n, path in enumerate(paths)] if found else []

    if ranks.is_main:
        start = find_start(job, lambda paths: of_all_ranks(ranks.broadcast(paths)))
        return ranks.broadcast(start)
    message: Start | list[Path] | None = None
    while isinstance(message := ranks.broadcast(message), list):
        of_all_ranks(message)
    return message


def _train(job: Job, start: Start, runtime: "Runtime", stop: Stop) -> dict[str, Any]:
    # Imported in the rank: reporting a finished run needs no torch.
    from app.assembly import open_data, open_trainer
    from app.training.bad_steps import NotFinite
    from app.training.model.wrapped import WrappedModel

    with open_data(job, runtime, stop, start) as loaders:
        model = WrappedModel(loaders, runtime, job.folder)
        if job.rung:
            pausing = replace(job.config.train, stop_at=step_of(job.rung, loaders.total_steps))
            job = replace(job, config=replace(job.config, train=pausing))
        with open_trainer(job, start, model, loaders, stop) as trainer:
            try:
                return trainer.fit()
            except NotFinite as error:
                command = _replay_command(job, error.step)
                raise Failure(f"{error}\nTo examine that step: {command}") from None


def _replay_command(job: Job, step: int) -> str:
    words = ["mode=replay", f"resume={quoted(terminal.short(job.folder))}", f"replay.step={step}"]
    if job.config.code == "stored":
        words.append("code=stored")
    return f"python -m app {shlex.join(words)}"
