"""Read a halving sweep's rungs, the points where its jobs pause, and keep their scores there."""

import itertools
from fractions import Fraction
from typing import Any

from omegaconf import ListConfig

from app.config.job import Rung, step_in_run
from app.errors import Refusal
from app.runs.continuing import holds_work
from app.runs.summary import objective_of
from app.sweeps.planning import PlannedJob


def read_rungs(given: Any) -> list[Rung]:
    """Check hydra.sweeper.rungs, and return it as steps or as fractions of a job's length."""
    if given is None:
        return [Fraction(1, 9), Fraction(1, 3)]
    rungs = list(given) if isinstance(given, list | ListConfig) else [given]
    are_steps = all(type(rung) is int and rung >= 1 for rung in rungs)
    are_fractions = all(type(rung) is float and 0 < rung < 1 for rung in rungs)
    are_numbers = bool(rungs) and (are_steps or are_fractions)
    if not are_numbers or any(earlier >= later for earlier, later in itertools.pairwise(rungs)):
        raise Refusal(
            f"hydra.sweeper.rungs={given} is not valid. Give rising steps, such as [100,300], or "
            "rising fractions of a job's length, such as [0.1,0.5]."
        )
    # Convert through str, since 0.1 as a float is a little more than a tenth.
    return rungs if are_steps else [Fraction(str(rung)) for rung in rungs]


def describe_rung(rung: Rung | None) -> str:
    if rung is None:
        return "the end"
    return f"step {rung}" if isinstance(rung, int) else f"{rung} of the length"


def check_jobs(planned: list[PlannedJob], rungs: list[Rung]) -> None:
    """Refuse, before any job starts, a sweep whose jobs could not be compared at the rungs."""
    first = planned[0].job.config
    for entry in planned:
        config = entry.job.config
        if config.mode != "train":
            raise Refusal(
                f"hydra/sweeper=halving only trains. Leave it out for mode={config.mode}."
            )
        if config.train.stop_at:
            raise Refusal("halving sets train.stop_at itself. Give hydra.sweeper.rungs instead.")
        if (config.objective, config.goal or "min") != (first.objective, first.goal or "min"):
            raise Refusal(
                "halving compares jobs by one `objective` and `goal`. Give all jobs the same ones."
            )
        if config.resume and isinstance(rungs[0], Fraction):
            raise Refusal(
                "with resume=, a job may start past a rung that is a fraction of its length. Give "
                "hydra.sweeper.rungs as steps that come after the checkpoint's step."
            )
        if holds_work(entry.folder):
            _check_stored(entry, rungs)


def has_score(rung: Rung, entry: PlannedJob) -> bool:
    return _score_key(rung, entry.folder.result()) in entry.folder.job_info().get("scores", {})


def save_score(rung: Rung, entry: PlannedJob) -> None:
    """Save the objective of a job that has reached the rung.

    The score goes into job.json, because result.json is overwritten when the job trains on.
    """
    _check_not_beyond(rung, entry)
    result = entry.folder.result()
    kept = entry.folder.job_info().get("scores", {})
    entry.folder.update_job_info(scores=kept | {_score_key(rung, result): objective_of(result)})


def score_at(rung: Rung | None, entry: PlannedJob) -> float | None:
    """Return the job's objective at a rung, or at its end if `rung` is None.

    The score is None if the objective was not finite. A job that ended before the rung is scored by
    its last value.
    """
    result = entry.folder.result()
    if rung is None:
        return objective_of(result)
    score: float | None = entry.folder.job_info()["scores"][_score_key(rung, result)]
    return score


def _score_key(rung: Rung, result: dict[str, Any]) -> str | None:
    """Return the key of a score in job.json, or None before the job has built its data.

    The key is "step/total". It includes the length because the learning rate schedule depends on
    it.
    """
    step = step_in_run(rung, result)
    return None if step is None else f"{step}/{result['total_steps']}"


def _check_stored(entry: PlannedJob, rungs: list[Rung]) -> None:
    """Refuse a folder whose earlier training cannot be scored at these rungs."""
    stored, asked = entry.folder.config().train, entry.job.config.train
    has_other_epochs = not asked.max_steps and stored.epochs != asked.epochs
    if stored.max_steps != asked.max_steps or has_other_epochs:
        raise Refusal(
            f"{entry.job.folder} was started with a different train.epochs or train.max_steps, so "
            "its scores cannot be compared with new ones. Give the sweep another name."
        )
    for rung in rungs:
        if not has_score(rung, entry):
            _check_not_beyond(rung, entry)


def _check_not_beyond(rung: Rung, entry: PlannedJob) -> None:
    """Refuse a job that has already trained past the rung."""
    result = entry.folder.result()
    step = step_in_run(rung, result)
    # A script is scored by its own first evaluation at or after the rung.
    scored_before = result.get("previous_score_step", result.get("step", 0) - 1)
    if step is not None and scored_before >= step:
        raise Refusal(
            f"{entry.job.folder} is at step {result['step']}, and was not scored at step {step}. "
            "Set hydra.sweeper.rungs to steps that this job has paused at or not yet reached, or "
            "give the sweep another name."
        )
