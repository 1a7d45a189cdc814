"""Adapt a DataLoader's sampler, so that an epoch's order does not depend on earlier epochs."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from app.core.notices import Notices
from app.core.optional_methods import optional_method


class EpochSampler:
    """Wraps a sampler as the function that `data.sampler` or `data.batch_sampler` expects."""

    def __init__(self, sampler: Any, reseed: Callable[[], None], notices: Notices) -> None:
        """Draw the first epoch twice, and stop the run if the sampler keeps state between them."""
        self.sampler = sampler

        def first_epoch() -> list[Any]:
            reseed()
            drawn = self(None, 0, torch.Generator().manual_seed(0))
            return [np.asarray(each).tolist() for each in drawn]

        # Draw even if the safeguards are off, so that their setting changes no such sampler's bits.
        if first_epoch() != first_epoch():
            notices.stop(
                f"{type(sampler).__name__} keeps state from one epoch to the next, which a "
                "continued run would lack. Give it set_epoch(epoch), and make its order depend "
                "only on the epoch."
            )

    def __call__(self, dataset: Any, epoch: int, generator: torch.Generator) -> list[Any]:
        """Return the sampler's indices, or batches of indices, for one epoch.

        The random generators that the sampler holds are first replaced by ones seeded for this
        epoch. So are those of the sampler within a batch sampler.
        """
        for each in (self.sampler, getattr(self.sampler, "sampler", None)):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)  # type: ignore[union-attr]
        replace_generators(self.sampler, generator)
        return list(self.sampler)


def replace_generators(sampler: Any, generator: torch.Generator) -> None:
    """Give a sampler, and the one within a batch sampler, generators with this one's seed."""
    seed = generator.initial_seed()
    for each in (sampler, getattr(sampler, "sampler", None)):
        attributes = getattr(each, "__dict__", {})
        for name, value in attributes.items():
            if isinstance(value, torch.Generator):
                attributes[name] = generator
            elif isinstance(value, np.random.Generator):
                attributes[name] = np.random.default_rng(seed)
            elif isinstance(value, np.random.RandomState | random.Random):
                attributes[name] = type(value)(seed % 2**32)


class SampledSubset(Subset[Any]):
    """The samples that the sampler of a validation, test or prediction loader chooses."""

    def describe(self, indices: torch.Tensor, predictions: dict[str, Any]) -> dict[str, Any]:
        """Return each prediction's index in the whole dataset, and that dataset's own columns."""
        original = torch.tensor([self.indices[index] for index in indices.tolist()])
        describe = optional_method(self.dataset, "describe")
        return {"index": original} | (describe(original, predictions) if describe else {})
