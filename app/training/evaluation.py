"""Scoring a split: every sample once, and no trace left in the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from app.core.fingerprints import changed
from app.core.loading.batches import HeldInputs, LocalBatch
from app.core.means import PassMetrics, weighted_means
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_all
from app.core.system.memory import PassOutOfMemory, pass_may_run_out
from app.errors import Refusal
from app.runs.logs import loggable, numbers
from app.safeguards.inventory import Fingerprints, Kind
from app.safeguards.policy import Change, enforce
from app.training.data.data_loaders import DataLoaders
from app.training.model.batch_loss import BatchLoss
from app.training.model.task_module import Rows, on_host
from app.training.model.wrapped import WrappedModel
from app.training.progress import Progress

Scored = tuple[list[PassMetrics], list[Rows]]
# On a GPU a pass's metrics arrive in pinned memory, which must not pile up over a large split.
_MOST_UNREAD_PASSES = 64
_MOST_NOTICES = 3


def evaluate(model: WrappedModel, loaders: DataLoaders, split: str, step: int) -> dict[str, Any]:
    """Numbers, and any text or figures. Every rank must ask. Empty if there is no such split."""
    while loaders.sets_of(split):
        try:
            with scoring(model, loaders, split, step) as own_names:
                scores = {
                    n: v
                    for key in loaders.sets_of(split)
                    for n, v in _score_set(model, loaders, key).items()
                }
            return scores | own_names
        except PassOutOfMemory as error:
            loaders.shrink_or_raise(error)
    return {}


@contextmanager
def scoring(
    model: WrappedModel, loaders: DataLoaders, split: str, step: int
) -> Iterator[dict[str, Any]]:
    """In eval mode, between the task's hooks. What `after_split` returns is put into the dict."""
    module, epoch = model.module, loaders.epochs.epoch_of(max(0, step - 1))
    progress, scores = Progress(step, loaders.total_steps, epoch, split=split), {}

    def call_hook(name: str) -> None:
        module.progress = progress
        if hook := optional_method(module.task, name):
            returned = model.call(
                derive(loaders.config.seed, name, split), hook, module.model, progress
            )
            scores.update(loggable(returned or {}, f"the task's {name}"))

    with model.eval_mode():
        is_watched = module.names_its_scores and loaders.config.trains()
        before = _fingerprints(model) if is_watched else {}
        call_hook("before_split")
        model.buffers.begin()  # with what that hook has written, such as a bank of features
        yield scores
        call_hook("after_split")
        if is_watched:
            written = changed(before, _fingerprints(model))[:_MOST_NOTICES]
            enforce(Change.IN_EVALUATION, written, model.runtime.notices, split=split)


def _fingerprints(model: WrappedModel) -> Fingerprints:
    model.runtime.reshard()
    return model.inventory.fingerprints(Kind.BUFFER) | model.inventory.fingerprints(Kind.PARAMETER)


def _score_set(model: WrappedModel, loaders: DataLoaders, key: str) -> dict[str, Any]:
    model.module.progress = replace(model.module.progress, split=key)
    passes, outputs = _forward_passes(model, loaders, key)
    model.runtime.synchronize()
    means = weighted_means(passes, model.runtime.ranks, key)
    return means | _score_whole_split(model, outputs, key, loaders.config.seed)


def score_batch(model: WrappedModel, batch: LocalBatch) -> Iterator[Scored]:
    """Run a batch's passes, and yield their results as they come. Call it in `eval_mode`."""
    if model.batch_loss:
        yield _score_global_batch(model, batch)
        return
    for micro_batch, inputs in batch:
        model.buffers.roll_back()
        output = model.forward(micro_batch, inputs)
        has_outputs = output.outputs and not micro_batch.is_padding
        yield output.metrics, [output.outputs] if has_outputs else []


def _forward_passes(model: WrappedModel, loaders: DataLoaders, key: str) -> Scored:
    passes: list[PassMetrics] = []
    outputs: list[Rows] = []
    read = 0  # of the passes
    model.buffers.roll_back()
    before = model.inventory.fingerprints(Kind.BUFFER)
    for batch in loaders.scored_batches(key, in_global_batches=bool(model.batch_loss)):
        with pass_may_run_out("eval_batch_size", batch.largest_micro_batch):
            for new_passes, new_outputs in score_batch(model, batch):
                passes += new_passes
                outputs += new_outputs
                if len(passes) - read >= _MOST_UNREAD_PASSES:
                    model.runtime.synchronize()
                    passes[read:], read = [each.as_floats() for each in passes[read:]], len(passes)
    if not model.batch_loss:  # whose queue is meant to stay as it is
        written = changed(before, model.inventory.fingerprints(Kind.BUFFER))
        enforce(Change.IN_LATER_PASS, written, model.runtime.notices)
    model.buffers.roll_back()
    return passes, outputs


def _score_global_batch(model: WrappedModel, batch: LocalBatch) -> Scored:
    model.buffers.roll_back()
    inputs = list(batch.inputs)
    batch.inputs = HeldInputs(inputs)
    output = BatchLoss(model, batch).forward(batch.micro_batches[0], inputs[0])
    is_wanted = model.runtime.ranks.is_main and optional_method(model.module.task, "score_split")
    return output.metrics, [on_host(output.outputs)] if is_wanted else []


def _score_whole_split(
    model: WrappedModel, own: list[Rows], split: str, seed: int
) -> dict[str, Any]:
    score_split, ranks = optional_method(model.module.task, "score_split"), model.runtime.ranks
    if score_split is None:
        return {}
    # Ranks hold consecutive micro-batches, so this is the order of the split.
    parts = [part for of_rank in ranks.all_gather(own) for part in of_rank]
    if not parts:
        raise Refusal("the task has `score_split`, but returns no `outputs` for it. Return them.")
    try:
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    except (KeyError, RuntimeError) as error:
        raise Refusal(
            f"the task's `outputs` cannot be joined ({error}). Give every batch the same names, "
            "and shapes that differ in their first dimension alone."
        ) from None
    seed_all(derive(seed, "score", split), model.runtime.device)
    # On every rank, or a torchmetrics metric that syncs would wait for ever.
    scores = loggable(score_split(outputs), "the task's score_split")
    scores |= ranks.broadcast(numbers(scores))
    return {f"{split}/{name}": value for name, value in scores.items()}
