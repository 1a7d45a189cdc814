"""mode=replay runs one step of a stored run again, and writes what it finds to replay.json."""

import math
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from app import terminal
from app.assembly import open_data, open_trainer
from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.system.files import write_json
from app.diagnostics.replay import Examiner, Findings
from app.errors import Refusal
from app.launch.imports import import_targets, lightning_callbacks
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.continuing import Start
from app.runs.folder import RunFolder
from app.runs.logs import finite_or_none, read_metrics, training_losses
from app.runs.provenance import code_copies
from app.runs.replaying import attempt_at, reasons_to_differ, require_same_size, start_before
from app.runs.resume_paths import run_holding
from app.training.model.wrapped import WrappedModel

_NEVER = 10**12  # an interval, in steps, that no run reaches
_WORST_SHOWN = 3


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    named = Path(str(job.config.resume)).expanduser()
    examined = RunFolder(run_holding(named))
    step = job.config.replay.step or 0
    start = start_before(step, job, named)
    # The steps up to the replayed one are an ordinary training run, in a temporary folder.
    scratch = partial(tempfile.TemporaryDirectory, dir=job.folder, prefix=".steps-")
    with scratch() if ranks.is_main else nullcontext("") as path:
        training_job = as_training_job(job, examined, Path(ranks.broadcast(path)), step)
        work = partial(_examine, training_job, examined, start, job.config.debug.anomaly)
        findings = launch(work, training_job, stop)
        result = {}
        if ranks.is_main:
            result = _report(job, examined, RunFolder(training_job.folder), findings)
    return ranks.broadcast(result)


def as_training_job(job: Job, examined: RunFolder, folder: Path, step: int) -> Job:
    """Return a job that trains in `folder` as the examined run did at `step`.

    It makes no periodic checkpoints, and skips validation if training did not depend on that.
    """
    config, result = job.config, examined.result()
    settings = replace(config.train, patience=None, stop_at=None, keep_every=None)
    settings.checkpoint_every = _NEVER
    if config.is_lightning():
        import_targets(config, job.workdir)
    elif not result.get("follows_validation", True):  # a Lightning hook may read the scores
        settings.validate_every = _NEVER
    config = replace(
        config,
        mode="train",
        train=settings,
        callbacks=lightning_callbacks(config),  # an experiment tracker should not log these steps
        debug=replace(config.debug, anomaly=False),
    )
    # Batch norm and dropout must see the same micro-batches as in the original run.
    size = attempt_at(step, result)["layout"].get("micro_batch_size")
    if size and not config.pins_micro_batch():
        config = config.with_dataloader(micro_batch_size=size)
    return replace(job, config=config, folder=folder, lock_inode=None)


def _examine(
    job: Job, examined: RunFolder, start: Start, anomaly: bool, runtime: Runtime, stop: Stop
) -> Findings:
    """Train up to the step and examine it. This runs on every rank."""
    step = job.config.replay.step or 0
    with open_data(job, runtime, stop, start) as loaders:
        require_same_size(examined, loaders.splits.train_size)
        if step > loaders.total_steps:
            raise Refusal(
                f"replay.step={step}, but the run has {loaders.total_steps} steps. Give an earlier "
                "step."
            )
        model = WrappedModel(loaders, runtime, job.folder)
        with open_trainer(job, start, model, loaders, stop) as trainer:
            return Examiner(trainer, step, anomaly).examine()


def _report(job: Job, examined: RunFolder, scratch: RunFolder, found: Findings) -> dict[str, Any]:
    """Print the findings, write replay.json, and return the replay's stored result."""
    folder, scratch_result = RunFolder(job.folder), scratch.result()
    step = job.config.replay.step or 0
    terminal.copy_to(folder.log)
    for text in found.notices:
        terminal.notice(text)
    attempt = scratch_result["attempts"][-1] | {"last_step": step}
    if copy := code_copies.copy_of(scratch.path):
        attempt["code"] = None
        code_copies.link(folder.path, copy)
    losses = training_losses(found.metrics)
    rows = (row for row in read_metrics(examined.path) if row["step"] == step)
    logged_row = next((row for row in rows if losses.keys() & row), {})
    replayed: dict[str, Any] = {
        "step": step,
        "indices": found.indices,
        "loss": next(iter(finite_or_none(losses).values()), None),
        "logged_loss": logged_row.get(next(iter(losses), "")),
        "metrics": finite_or_none(found.metrics),
        "sample_losses": [
            v if v is None or math.isfinite(v) else None for v in found.sample_losses
        ],
        "grad_norms": finite_or_none(found.grad_norms),
    }
    write_json(folder.path / "replay.json", replayed)
    _show(step, found)
    reasons = "; ".join(dict.fromkeys(reasons_to_differ(job, examined, attempt)))
    loss = next(iter(losses.values()), None)
    _compare_losses(loss, replayed["logged_loss"], reasons, step_finished=not found.error)
    terminal.say(f"Replay: {terminal.short_path(folder.path / 'replay.json')}")

    kept = {
        key: scratch_result[key]
        for key in ("execution", "data_sizes", "code_sha256", "data_sha256")
    }
    folder.begin(job, scratch.environment(), attempts=[attempt], **kept)
    return folder.update_result(
        status="failed" if found.error else "finished",
        error=found.error,
        step=step,
        metrics=finite_or_none(found.metrics),
        notices=scratch_result["notices"] + found.notices,
    )


def _show(step: int, found: Findings) -> None:
    def worst(values: list[tuple[Any, float]]) -> str:
        # NaN comes first, and then the largest values.
        ranked = sorted(values, key=lambda pair: -math.inf if math.isnan(pair[1]) else -pair[1])
        return ", ".join(f"{name} ({value:.4g})" for name, value in ranked[:_WORST_SHOWN]) or "none"

    pairs = zip(found.indices, found.sample_losses, strict=True)
    losses = [(index, loss) for index, loss in pairs if loss is not None]
    terminal.say(f"step {step}: {len(found.indices)} samples", "bold")
    terminal.say(f"  highest losses: samples {worst(losses)}")
    terminal.say(f"  largest gradients: {worst(list(found.grad_norms.items()))}")


def _compare_losses(
    loss: float | None, logged: float | None, reasons: str, step_finished: bool
) -> None:
    """Say whether the replayed loss equals the logged one, and why it may differ."""
    if logged is not None and loss == logged:
        terminal.say(f"  the loss, {loss!r}, equals the logged loss to the bit")
    elif logged is not None:
        cause = reasons or "use mode=verify to look for the cause"
        terminal.notice(f"the replayed loss is {loss!r}, but the run logged {logged!r}: {cause}")
    elif reasons:
        why = "the run logged no loss" if step_finished else "the step gave no loss"
        terminal.notice(f"{why} to compare with, and the replay may differ from the run: {reasons}")
