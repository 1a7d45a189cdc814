"""Scoring a split. Every sample counts once, and the model is left as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from app.core.fingerprints import changed
from app.core.loading.batches import HeldInputs, LocalBatch
from app.core.means import PassMetrics, weighted_means
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_all
from app.core.system.memory import PassOutOfMemory, catch_out_of_memory
from app.errors import Refusal
from app.runs.logs import loggable, only_numbers
from app.safeguards.inventory import Fingerprints, Kind
from app.safeguards.policy import Change, enforce
from app.training.data.data_loaders import DataLoaders
from app.training.data.scored_batches import scored_batches
from app.training.model.batch_loss import BatchLoss
from app.training.model.task_module import Rows
from app.training.model.wrapped import WrappedModel
from app.training.progress import Progress
from app.training.split_outputs import copy_rows_to_cpu, join_outputs

PassResults = tuple[list[PassMetrics], list[Rows]]  # the passes' metrics, and their `outputs`
# On a GPU a pass's metrics arrive in pinned memory, which must not pile up over a large split.
_MOST_UNREAD_PASSES = 64
_MOST_NOTICES = 3


def evaluate(model: WrappedModel, loaders: DataLoaders, split: str, step: int) -> dict[str, Any]:
    """Score the model on a split, and return its metrics with any text or figures.

    It is a collective. The result is empty if the data has no such split. If a pass runs out of
    memory, the split is scored again in smaller batches where that is allowed.
    """
    while loaders.dataset_names(split):
        try:
            with scoring(model, loaders, split, step) as hook_scores:
                scores: dict[str, Any] = {}
                for key in loaders.dataset_names(split):
                    scores |= _score_set(model, loaders, key)
            return scores | hook_scores
        except PassOutOfMemory as error:
            loaders.shrink_or_raise(error)
    return {}


@contextmanager
def scoring(
    model: WrappedModel, loaders: DataLoaders, split: str, step: int
) -> Iterator[dict[str, Any]]:
    """Run the block in eval mode, between the task's `before_split` and `after_split` hooks.

    What those hooks return is added to the dict that is yielded.
    """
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
        is_watched = module.has_after_split and loaders.config.trains()
        before = weight_fingerprints(model) if is_watched else {}
        call_hook("before_split")
        # The passes start from the buffers as that hook has left them, such as a feature bank.
        model.buffers.begin()
        yield scores
        call_hook("after_split")
        if is_watched:
            written = changed(before, weight_fingerprints(model))[:_MOST_NOTICES]
            enforce(Change.IN_EVALUATION, written, model.runtime.notices, split=split)


def weight_fingerprints(model: WrappedModel) -> Fingerprints:
    model.runtime.reshard()
    return model.inventory.fingerprints(Kind.BUFFER) | model.inventory.fingerprints(Kind.PARAMETER)


def _score_set(model: WrappedModel, loaders: DataLoaders, key: str) -> dict[str, Any]:
    """Score one set of a split, such as "val" or "val/<name>"."""
    model.module.progress = replace(model.module.progress, split=key)
    passes, outputs = _forward_passes(model, loaders, key)
    model.runtime.synchronize()
    means = weighted_means(passes, model.runtime.ranks, key)
    return means | _score_whole_split(model, outputs, key, loaders.config.seed)


def score_batch(model: WrappedModel, batch: LocalBatch) -> Iterator[PassResults]:
    """Run a batch's forward passes, and yield each one's results. Call this in `eval_mode`."""
    if model.batch_loss:
        yield _score_global_batch(model, batch)
        return
    for micro_batch, inputs in batch:
        model.buffers.roll_back()
        output = model.forward(micro_batch, inputs)
        has_outputs = output.outputs and not micro_batch.is_padding
        yield output.metrics, [output.outputs] if has_outputs else []


def _forward_passes(model: WrappedModel, loaders: DataLoaders, key: str) -> PassResults:
    """Run this rank's share of a set through the model, and collect the results."""
    passes: list[PassMetrics] = []
    outputs: list[Rows] = []
    converted = 0  # the number of passes whose metrics are floats by now
    model.buffers.roll_back()
    before = model.inventory.fingerprints(Kind.BUFFER)
    for batch in scored_batches(loaders, key, in_global_batches=bool(model.batch_loss)):
        with catch_out_of_memory("eval_batch_size", batch.largest_micro_batch):
            for new_passes, new_outputs in score_batch(model, batch):
                passes += new_passes
                outputs += new_outputs
                if len(passes) - converted >= _MOST_UNREAD_PASSES:
                    model.runtime.synchronize()
                    passes[converted:] = [each.as_floats() for each in passes[converted:]]
                    converted = len(passes)
    # A `batch_loss` may keep a queue in a buffer. Dropping those writes is intended, so it needs no
    # notice.
    if not model.batch_loss:
        written = changed(before, model.inventory.fingerprints(Kind.BUFFER))
        enforce(Change.IN_LATER_PASS, written, model.runtime.notices)
    model.buffers.roll_back()
    return passes, outputs


def _score_global_batch(model: WrappedModel, batch: LocalBatch) -> PassResults:
    """Score one global batch with the task's `batch_loss`. Only rank 0 returns its outputs."""
    model.buffers.roll_back()
    inputs = list(batch.inputs)
    batch.inputs = HeldInputs(inputs)
    output = BatchLoss(model, batch).forward(batch.micro_batches[0], inputs[0])
    is_wanted = model.runtime.ranks.is_main and optional_method(model.module.task, "score_split")
    return output.metrics, [copy_rows_to_cpu(output.outputs)] if is_wanted else []


def _score_whole_split(
    model: WrappedModel, own: list[Rows], split: str, seed: int
) -> dict[str, Any]:
    """Gather all ranks' outputs, and return what the task's `score_split` makes of them."""
    score_split, ranks = optional_method(model.module.task, "score_split"), model.runtime.ranks
    if score_split is None:
        return {}
    # Ranks hold consecutive micro-batches, so this is the order of the split.
    parts = [part for of_rank in ranks.all_gather(own) for part in of_rank]
    if not parts:
        raise Refusal(
            "the task has `score_split`, but returns no `outputs` for it. Add `outputs`, a dict of "
            "tensors, to what the task returns."
        )
    outputs = join_outputs(parts)
    seed_all(derive(seed, "score", split), model.runtime.device)
    # Every rank calls it, or a torchmetrics metric that syncs would wait for ever.
    scores = loggable(score_split(outputs), "the task's score_split")
    scores |= ranks.broadcast(only_numbers(scores))
    return {f"{split}/{name}": value for name, value in scores.items()}
