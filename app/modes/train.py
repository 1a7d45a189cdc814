"""mode=train."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app import terminal
from app.config.job import Job, step_of
from app.monitoring.provenance import changed_since
from app.records.checkpoints import checksums
from app.records.continuing import Start, find_start
from app.records.folder import RunFolder
from app.runtime.launch import launch
from app.runtime.ranks import Ranks
from app.runtime.signals import Stop

if TYPE_CHECKING:
    from app.runtime.plain import Runtime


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
    from app.assembly import open_data, train
    from app.training.model import WrappedModel

    with open_data(job, runtime, start) as loaders:
        model = WrappedModel(loaders, runtime)
        if job.rung:
            pausing = replace(job.config.train, stop_at=step_of(job.rung, loaders.total_steps))
            job = replace(job, config=replace(job.config, train=pausing))
        return train(job, start, model, loaders, stop)
