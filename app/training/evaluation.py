"""Scoring a split: every sample once, and no trace left in the model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from app.errors import Refusal
from app.records.logs import loggable, numbers
from app.runtime.seeding import derive, seed_all
from app.training.batches import Samples, deal, seeded
from app.training.loading import Loader
from app.training.metrics import Reading, weighted_means
from app.training.session import Session


def evaluate(session: Session, split: str) -> dict[str, Any]:
    """Numbers, and any text or figures. Every rank must ask. Empty if there is no such split."""
    config = session.config
    if config.debug.overfit and split == "val":
        loader, samples = session.loaders["train"], next(session.epochs.rest_of_epoch(0))
    elif split in session.loaders and not config.debug.overfit:
        loader = session.loaders[split]
        samples = seeded(np.arange(session.sizes[split]), config.seed, split)
    else:
        return {}
    if config.debug.eval_batches:
        samples = samples[: config.debug.eval_batches * config.dataloader.batch_size]

    with session.scoring() as buffers:
        while (passes := _passes(session, loader, samples, split, buffers)) is None:
            session.buffers.restore(buffers)
        readings, outputs = passes
        session.runtime.wait()
        means = weighted_means(readings, session.runtime.ranks, split)
        return means | _whole_split_scores(session, outputs, split)


def _passes(
    session: Session, loader: Loader, samples: Samples, split: str, buffers: list[Tensor]
) -> tuple[list[Reading], list[dict[str, Tensor]]] | None:
    """None if the evaluation batch has shrunk, and the split must be scored again."""
    config, ranks = session.config, session.runtime.ranks
    share = deal(samples, config.eval_batch_size(ranks.size), ranks, derive(config.seed, split))
    readings, outputs = [], []
    ((_, batches),) = loader.serve([share])
    try:
        for micro_batch, batch in zip(share.micro_batches, batches, strict=True):
            outcome, weight = session.forward(micro_batch, batch)
            session.buffers.restore(buffers)
            if weight:
                readings.append((weight, outcome.scalars))
            if outcome.outputs and not micro_batch.is_filler:
                outputs.append(outcome.outputs)
    except Exception as error:
        if not session.shrinks_after(error, "eval_batch_size", share):
            raise
        return None
    return readings, outputs


def _whole_split_scores(
    session: Session, own: list[dict[str, Tensor]], split: str
) -> dict[str, Any]:
    score, ranks = getattr(session.module.task, "score_split", None), session.runtime.ranks
    if score is None:
        return {}
    # Ranks hold consecutive micro-batches, so this is the order of the split.
    parts = [part for of_rank in ranks.gather(own) for part in of_rank]
    if not parts:
        raise Refusal("the task has `score_split`, but returns no `outputs` for it. Return them.")
    try:
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    except (KeyError, RuntimeError) as error:
        raise Refusal(
            f"the task's `outputs` cannot be joined ({error}). Give every batch the same names, "
            "and shapes that differ in their first dimension alone."
        ) from None
    seed_all(derive(session.config.seed, "score", split), session.runtime.device)
    # On every rank, or a torchmetrics metric that syncs would wait for ever.
    scores = loggable(score(outputs), "the task's score_split")
    scores |= ranks.broadcast(numbers(scores))
    return {f"{split}/{name}": value for name, value in scores.items()}
