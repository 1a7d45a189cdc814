"""Scoring a split: every sample once, and no trace left in the model."""

import numpy as np
import torch

from app.runtime.seeding import derive
from app.training.batches import deal, seeded
from app.training.metrics import Reading, weighted_means
from app.training.session import Session


def evaluate(session: Session, split: str) -> dict[str, float]:
    """Every rank must ask. Empty if the data has no such split."""
    config, ranks = session.config, session.runtime.ranks
    size = config.dataloader.eval_batch_size or session.micro_batch_size
    if config.debug.overfit and split == "val":
        loader, samples = session.loaders["train"], next(session.epochs.rest_of_epoch(0))
    elif split in session.loaders and not config.debug.overfit:
        loader = session.loaders[split]
        samples = seeded(np.arange(session.sizes[split]), config.seed, split)
    else:
        return {}
    if config.debug.eval_batches:
        samples = samples[: config.debug.eval_batches * config.dataloader.batch_size]

    readings: list[Reading] = []
    buffers = session.buffers.copy()
    session.module.eval()
    with torch.no_grad():
        for share, batches in loader.serve(
            [deal(samples, size, ranks, derive(config.seed, split))]
        ):
            for micro_batch, batch in zip(share.micro_batches, batches, strict=True):
                outcome, weight = session.forward(micro_batch, batch)
                session.buffers.restore(buffers)
                if weight:
                    readings.append((weight, outcome.scalars))
    session.module.train()
    if session.runtime.device.type == "cuda":
        torch.cuda.synchronize()
    return weighted_means(readings, ranks, split)
