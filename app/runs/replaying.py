"""Where the replay of a step starts, and what may keep it from being the step that was."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.config.job import Job
from app.config.kinds import Kind, changes
from app.core.checkpoint import folders as checkpoint_folders
from app.errors import Refusal
from app.runs.continuing import Start
from app.runs.folder import RunFolder
from app.runs.provenance.origin import lasting_attempts
from app.runs.sources import checkpoint_at, initial_weights, run_holding, stored_config


def start_before(step: int, job: Job, named: Path) -> Start:
    """The nearest whole checkpoint, or else what the run itself began from."""
    run = RunFolder(run_holding(named))
    if (named / checkpoint_folders.MANIFEST).exists():
        if checkpoint_folders.manifest(checkpoint_at(named)[0])["step"] >= step:
            raise Refusal(f"{named} is not before step {step}. Name its run in `resume`.")
        return _start_at(named, job)
    if run.config().mode != "train":
        raise Refusal(f"{run.path} holds a mode={run.config().mode} run. Name one that trained.")
    damaged: list[str] = []
    for checkpoint in checkpoint_folders.newest_first(run.checkpoints):
        if checkpoint_folders.step_of(checkpoint) < step:
            if not (fault := checkpoint_folders.damage(checkpoint)):
                return _start_at(checkpoint, job, *damaged)
            damaged.append(f"checkpoint {checkpoint.name} is damaged ({fault})")
    if source := run.config().resume:
        return _start_at(_branching_point(run, Path(source).expanduser(), step), job, *damaged)
    weights = initial_weights(job.config.init) if job.config.init else None
    return Start(weights=weights, notices=[*damaged, "replaying from the start"])


def require_same_size(run: RunFolder, size: int | None) -> None:
    if (before := run.result().get("data_sizes", {}).get("train", size)) != size:
        raise Refusal(
            f"data.train had {before} samples in that run and has {size} now, so each step would "
            "see other samples. Restore the data."
        )


def attempt_at(step: int, result: dict[str, Any]) -> dict[str, Any]:
    """The one that made the step. A run that has no attempts stored counts as one."""
    alone = {"layout": result.get("execution", {})}
    return next((each for each in lasting_attempts(result) if each["first_step"] < step), alone)


def reasons_to_differ(job: Job, run: RunFolder, replayed: dict[str, Any]) -> Iterator[str]:
    """`replayed` is the replay's own attempt."""
    step = job.config.replay.step or 0
    for change in changes(run.config(), job.portable):
        if change.kind is not Kind.EXECUTION:
            yield f"you have changed {change.key}"
    for attempt in lasting_attempts(run.result()):
        if attempt["first_step"] >= step:
            continue
        if attempt["code_sha256"] != replayed["code_sha256"]:
            yield f"the run had other code{_kept_in(attempt, run)}"
        if attempt["data_sha256"] != replayed["data_sha256"]:
            yield "the run had other data"
        if attempt["total_steps"] != replayed["total_steps"]:
            yield "the run had another length then, and so other learning rates"
        layouts = attempt["layout"], replayed["layout"]
        keys = ["device", "threads"] + ["strategy", "world_size"] * (not job.config.exact)
        if other := [key for key in keys if layouts[0][key] != layouts[1][key]]:
            yield f"the rounding follows the layout ({', '.join(other)})"
        if attempt["first_step"] <= replayed["first_step"]:
            return


def _kept_in(attempt: dict[str, Any], run: RunFolder) -> str:
    return f", which is in {run.path / attempt['code']}" if attempt["code"] else ""


def _start_at(checkpoint: Path, job: Job, *notices: str) -> Start:
    changed = changes(stored_config(checkpoint), job.portable)
    return Start(checkpoint, changes=changed, notices=[*notices, f"replaying from {checkpoint}"])


def _branching_point(run: RunFolder, source: Path, step: int) -> Path:
    first = min((attempt["first_step"] for attempt in run.result().get("attempts", [])), default=0)
    if step <= first:
        raise Refusal(f"{run.path} began after step {first}. Replay step {step} of {source}.")
    if not source.name.startswith("step-"):
        source = RunFolder(source).checkpoints / f"step-{first:08d}"
    if checkpoint_folders.damage(source):
        raise Refusal(
            f"{run.path} has no checkpoint before step {step}, and the one that it began from is "
            "gone. train.keep_every keeps checkpoints for good."
        )
    return source
