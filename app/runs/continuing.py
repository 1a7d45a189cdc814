"""Decides whether a training job starts anew, continues in its folder, or resumes another run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app import terminal
from app.config.job import Job
from app.config.kinds import LENGTH, Change, KeyKind, changes
from app.config.schema import Config, Train
from app.core.checkpoint import folders as checkpoint_folders
from app.core.checkpoint.folders import Checksums
from app.errors import Refusal
from app.runs.folder import RunFolder
from app.runs.logs import read_metrics
from app.runs.resume_paths import checkpoint_at, initial_weights, stored_config


@dataclass(frozen=True)
class Start:
    """What a training job starts from. With no checkpoint or weights, it starts from scratch."""

    checkpoint: Path | None = None
    weights: Path | None = None  # the file that `init=` names, if there is no checkpoint yet
    # Whether the checkpoint is in the job's own folder, so that its logs are continued.
    in_place: bool = False
    # How the job's config differs from the checkpoint's.
    changes: list[Change] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def changed(self, *names: str) -> bool:
        """Return whether the experiment differs from the checkpoint's under any of these keys."""
        return any(c.kind is KeyKind.EXPERIMENT and c.is_under(*names) for c in self.changes)


def is_finished(job: Job) -> bool:
    """Return whether the job's folder already holds this run, finished or paused at `stop_at`.

    Raise a `Refusal` if the folder holds a different run.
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
    """Return what the job starts from, or None if its run has finished. Nothing is written."""
    folder = RunFolder(job.folder)
    if is_finished(job):
        return None
    if not has_saved(folder):
        notice = "this run stopped before its first checkpoint, and starts again"
        return _first_start(job, [notice] if holds_work(folder) else [], checksums)
    checkpoint, notices = checkpoint_folders.newest_intact(folder.checkpoints, checksums)
    changed = changes(folder.config(), job.portable)
    notices.append(f"continuing from checkpoint {checkpoint.name}")
    notices += [f"changed {c}" for c in changed if c.key in LENGTH]
    rounding = [c for c in changed if c.kind is KeyKind.ROUNDING]
    notices += [f"rounding may differ from here on: {c}" for c in rounding]
    return Start(checkpoint, in_place=True, changes=changed, notices=notices)


def has_saved(folder: RunFolder) -> bool:
    """Return whether the run has ever saved a checkpoint, even if that is gone by now."""
    return bool(
        checkpoint_folders.newest_first(folder.checkpoints) or folder.result().get("checkpoint")
    )


def holds_work(folder: RunFolder) -> bool:
    """Return whether the run in the folder has saved a checkpoint or logged a step.

    A run that failed before either leaves its folder free for a corrected command.
    """
    return has_saved(folder) or (folder.has_begun() and any(read_metrics(folder.path)))


def _first_start(job: Job, notices: list[str], checksums: Checksums) -> Start:
    """Return the start of a job without a checkpoint of its own: `resume=`, `init=` or nothing."""
    if job.config.resume is None:
        weights = None if job.config.init is None else initial_weights(job.config.init)
        return Start(weights=weights, notices=notices)
    checkpoint, damaged = checkpoint_at(Path(job.config.resume).expanduser(), checksums)
    changed = changes(stored_config(checkpoint), job.portable)
    if job.config.init is not None and any(
        change.is_under("init", "init_skip", "init_rename") for change in changed
    ):
        raise Refusal("resume= and init= both name weights to start from. Give one of them.")
    notices += [*damaged, f"starting from checkpoint {checkpoint}"]
    notices += [f"changed {c}" for c in changed if c.key not in ("name", "resume")]
    return Start(checkpoint, changes=changed, notices=notices)


def _check_same_origin(job: Job, began_from: str | None) -> None:
    """Refuse a `resume=` that names neither the job's folder nor the run that it began from.

    A folder continues from its own checkpoints, so another `resume=` would have no effect.
    """
    if job.config.resume is None:
        return
    asked = Path(job.config.resume).expanduser()
    origin = job.workdir / Path(began_from or job.folder).expanduser()
    # A path that no longer exists is accepted, since that run may only have been moved.
    if (
        origin.exists()
        and asked.exists()
        and not (asked.samefile(origin) or asked.samefile(job.folder))
    ):
        raise Refusal(
            f"{job.folder} holds a run that did not start from resume={asked}. Choose another name."
        )


def _check_same_experiment(job: Job, stored: Config, result: dict[str, Any]) -> bool:
    """Refuse any change to the experiment but a greater length. Return whether it is longer."""
    changed, gain = changes(stored, job.portable, result.get("follows_validation", False)), 0
    if result.get("total_steps") is not None:
        gain = _steps_gained(stored.train, job.config.train, result)
    refused = [
        c for c in changed if c.kind is KeyKind.EXPERIMENT and (c.key not in LENGTH or gain < 0)
    ]
    # A Lightning callback may act on training, which no config can show.
    refused += [c for c in changed if c.is_under(*result.get("acting_callbacks", []))]
    if refused:
        if (stored.script is None) != (job.config.script is None):  # all components differ too
            refused = [change for change in refused if change.key == "script"]
        listed = "".join(f"\n  {change}" for change in refused)
        folder = terminal.short_path(job.folder)
        raise Refusal(
            f"{folder} holds another experiment:{listed}\nChoose another name, with name=NEW. "
            f"To go on from its weights with these changes, also add resume={folder}"
        )
    return gain > 0


def _steps_gained(before: Train, after: Train, result: dict[str, Any]) -> int:
    """Return how many more steps the new config asks for than the stored run has in all.

    Only the sign is reliable, since a batch sampler's later epochs may have other numbers of steps.
    """
    total, epoch_steps = int(result["total_steps"]), result["steps_per_epoch"]
    if after.max_steps:
        return after.max_steps - total
    if epoch_steps is None:  # an IterableDataset that was not counted
        return -1
    steps_before = total if before.max_steps else before.epochs * epoch_steps
    return int(after.epochs * epoch_steps - steps_before)
