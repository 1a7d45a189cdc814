"""Finds where the replay of a step starts, and why it may differ from the original step."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.config.job import Job
from app.config.kinds import KeyKind, changes
from app.core.checkpoint import folders as checkpoint_folders
from app.errors import Refusal
from app.runs.continuing import Start
from app.runs.folder import RunFolder
from app.runs.provenance.origin import lasting_attempts
from app.runs.provenance.recording import changed_initial_weights
from app.runs.resume_paths import checkpoint_at, initial_weights, run_holding, stored_config


def start_before(step: int, job: Job, named: Path) -> Start:
    """Return the latest undamaged checkpoint before `step`, or else what the run began from.

    `named` is the path in `resume=`. If it is a checkpoint, that one is used.
    """
    run = RunFolder(run_holding(named))
    if (named / checkpoint_folders.MANIFEST).exists():
        if checkpoint_folders.manifest(checkpoint_at(named)[0])["step"] >= step:
            raise Refusal(
                f"the checkpoint {named} is not before step {step}. Set resume= to the run's "
                "folder instead."
            )
        return _start_at(named, job)
    if run.config().mode != "train":
        raise Refusal(f"{run.path} holds a mode={run.config().mode} run. Name one that trained.")
    damaged: list[str] = []
    for checkpoint in checkpoint_folders.newest_first(run.checkpoints):
        if checkpoint_folders.step_of(checkpoint) < step:
            if not (fault := checkpoint_folders.describe_damage(checkpoint)):
                return _start_at(checkpoint, job, *damaged)
            damaged.append(f"checkpoint {checkpoint.name} is damaged ({fault})")
    if source := run.config().resume:
        return _start_at(_branching_point(run, Path(source).expanduser(), step), job, *damaged)
    weights = initial_weights(job.config.init) if job.config.init else None
    return Start(weights=weights, notices=[*damaged, "replaying from the start"])


def require_same_size(run: RunFolder, size: int | None) -> None:
    """Refuse a training set whose size differs from the one that the run recorded."""
    if (before := run.result().get("data_sizes", {}).get("train", size)) != size:
        raise Refusal(
            f"data.train had {before} samples in that run and has {size} now, so each step would "
            "see different samples. Restore the data."
        )


def attempt_at(step: int, result: dict[str, Any]) -> dict[str, Any]:
    """Return the record in result.json of the attempt that trained `step`.

    A result that lists no such attempt counts as a single one, of which only the layout is known.
    """
    for attempt in lasting_attempts(result):
        if attempt["first_step"] < step:
            return attempt
    return {"layout": result.get("execution", {})}


def reasons_to_differ(job: Job, run: RunFolder, replayed: dict[str, Any]) -> Iterator[str]:
    """Yield the reasons why the replay may not match the run, as phrases that may repeat.

    `replayed` is the record of the replay's own attempt. It is compared with each attempt of the
    run that trained some of the replayed steps.
    """
    step = job.config.replay.step or 0
    for change in changes(
        run.config(), job.portable, run.result().get("follows_validation", False)
    ):
        if change.kind is not KeyKind.EXECUTION:
            yield f"you have changed {change.key}"
    if replayed["first_step"] == 0 and (file := changed_initial_weights(job, run.path)):
        yield f"{file} has changed since the run started from it"
    for attempt in lasting_attempts(run.result()):
        if attempt["first_step"] >= step:
            continue
        if attempt["code_sha256"] != replayed["code_sha256"]:
            where = f", which is in {run.path / attempt['code']}" if attempt["code"] else ""
            yield f"the run had other code{where}"
        if attempt["data_sha256"] != replayed["data_sha256"]:
            yield "the run had other data"
        if attempt["total_steps"] != replayed["total_steps"]:
            yield "the run had a different number of steps then, and so different learning rates"
        keys = ["device", "threads"]
        if not job.config.exact:
            keys += ["strategy", "world_size"]
        if other := [key for key in keys if attempt["layout"][key] != replayed["layout"][key]]:
            yield f"the run had different settings that affect rounding ({', '.join(other)})"
        if attempt["first_step"] <= replayed["first_step"]:
            return


def _start_at(checkpoint: Path, job: Job, *notices: str) -> Start:
    changed = changes(stored_config(checkpoint), job.portable)
    return Start(checkpoint, changes=changed, notices=[*notices, f"replaying from {checkpoint}"])


def _branching_point(run: RunFolder, source: Path, step: int) -> Path:
    """Return the checkpoint of `source` from which `run` was started with `resume=`."""
    first = min((attempt["first_step"] for attempt in run.result().get("attempts", [])), default=0)
    if step <= first:
        raise Refusal(f"{run.path} began after step {first}. Replay step {step} of {source}.")
    if not source.name.startswith("step-"):
        source = RunFolder(source).checkpoints / f"step-{first:08d}"
    if checkpoint_folders.describe_damage(source):
        raise Refusal(
            f"{run.path} has no checkpoint before step {step}, and the one that it began from is "
            "gone. Set train.keep_every in later runs, so that they keep older checkpoints."
        )
    return source
