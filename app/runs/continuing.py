"""Where a training job starts: afresh, where its folder left off, or from another run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.config.job import Job
from app.config.kinds import LENGTH, Change, Kind, changes
from app.config.schema import Config, Train
from app.core.checkpoint import folders as checkpoint_folders
from app.core.checkpoint.folders import Checksums
from app.errors import Refusal
from app.runs.folder import RunFolder
from app.runs.logs import read_metrics
from app.runs.sources import checkpoint_at, initial_weights, stored_config


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None = None
    weights: Path | None = None  # of `init`, for a run that has no checkpoint yet
    # Whether the checkpoint is the job's own, so that its logs go on.
    in_place: bool = False
    # From the checkpoint's config to the job's.
    changes: list[Change] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def changed(self, *names: str) -> bool:
        """Whether the experiment differs from the checkpoint's under any of these keys."""
        return any(c.kind is Kind.EXPERIMENT and c.is_under(*names) for c in self.changes)


def is_finished(job: Job) -> bool:
    """Whether the job's folder holds this very run, finished or paused where the job asks.

    Refuses if it holds another.
    """
    folder = RunFolder(job.folder)
    folder.check_usable(job.config.mode)
    if job.config.mode != "train" or not holds_work(folder):
        return False
    result, stored = folder.result(), folder.config()
    _check_same_origin(job, stored.resume)
    longer = _check_same_experiment(job, stored, result)
    if result.get("status") == "paused":
        return bool(result["step"] == job.config.train.stop_at)
    return result.get("status") == "finished" and (result.get("stopped_early") or not longer)


def find_start(job: Job, checksums: Checksums = checkpoint_folders.checksums) -> Start | None:
    """None if the run has finished. Writes nothing."""
    folder = RunFolder(job.folder)
    if is_finished(job):
        return None
    if not holds_work(folder):
        return _first_start(job, [], checksums)
    if not _has_saved(folder):
        notice = "this run stopped before its first checkpoint, and starts again"
        return _first_start(job, [notice], checksums)
    checkpoint, notices = checkpoint_folders.newest_whole(folder.checkpoints, checksums)
    changed = changes(folder.config(), job.portable)
    notices.append(f"continuing from checkpoint {checkpoint.name}")
    notices += [f"changed {c}" for c in changed if c.key in LENGTH]
    notices += [f"other rounding from here on: {c}" for c in changed if c.kind is Kind.ROUNDING]
    return Start(checkpoint, in_place=True, changes=changed, notices=notices)


def _has_saved(folder: RunFolder) -> bool:
    return bool(
        checkpoint_folders.newest_first(folder.checkpoints) or folder.result().get("checkpoint")
    )


def holds_work(folder: RunFolder) -> bool:
    """A run that failed before it logged a step leaves its folder free for a corrected one."""
    return _has_saved(folder) or (folder.has_begun() and any(read_metrics(folder.path)))


def _first_start(job: Job, notices: list[str], checksums: Checksums) -> Start:
    if job.config.resume is None:
        if job.config.init is None:
            return Start(notices=notices)
        return Start(weights=initial_weights(job.config.init), notices=notices)
    checkpoint, damaged = checkpoint_at(Path(job.config.resume).expanduser(), checksums)
    changed = changes(stored_config(checkpoint), job.portable)
    if job.config.init is not None and any(
        change.is_under("init", "init_skip") for change in changed
    ):
        raise Refusal("resume= and init= both name weights to start from. Give one of them.")
    notices += [*damaged, f"starting from checkpoint {checkpoint}"]
    notices += [f"changed {c}" for c in changed if c.key not in ("name", "resume")]
    return Start(checkpoint, changes=changed, notices=notices)


def _check_same_origin(job: Job, began_from: str | None) -> None:
    """A folder goes on from its own checkpoints, so another `resume=` would have no effect."""
    if job.config.resume is None:
        return
    asked = Path(job.config.resume).expanduser()
    origin = job.workdir / Path(began_from or job.folder).expanduser()
    # An origin that is gone may only have moved.
    if (
        origin.exists()
        and asked.exists()
        and not (asked.samefile(origin) or asked.samefile(job.folder))
    ):
        raise Refusal(
            f"{job.folder} holds a run that did not start from resume={asked}. Choose another name."
        )


def _check_same_experiment(job: Job, stored: Config, result: dict[str, Any]) -> bool:
    """Refuse any change but a greater length, and say whether there is that one."""
    changed, gain = changes(stored, job.portable), 0
    if "total_steps" in result:
        gain = _steps_gained(stored.train, job.config.train, result)
    refused = [
        c for c in changed if c.kind is Kind.EXPERIMENT and (c.key not in LENGTH or gain < 0)
    ]
    if refused:
        listed = "".join(f"\n  {change}" for change in refused)
        raise Refusal(
            f"{job.folder} holds another experiment:{listed}\nChoose another name. To go on from "
            f"its weights with these changes, also add resume={job.folder}"
        )
    return gain > 0


def _steps_gained(before: Train, after: Train, result: dict[str, Any]) -> int:
    """The sign is what counts: a batch sampler's later epochs may have other numbers of steps."""
    total, an_epoch = int(result["total_steps"]), result["steps_per_epoch"]
    if after.max_steps:
        return after.max_steps - total
    if an_epoch is None:  # an IterableDataset that was not counted
        return -1
    return int(after.epochs * an_epoch - (total if before.max_steps else before.epochs * an_epoch))
