"""Turning a torch `Sampler` into the function (dataset, epoch, generator) that a run calls."""

import inspect
from collections.abc import Sized
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler, Sampler

from app.adapters.samplers import EpochSampler
from app.core.notices import Notices
from app.core.optional_methods import can_take, signature_of
from app.core.seeding import derive, generator_states, seed_host, set_generator_states
from app.errors import Refusal


def as_sampler_function(given: Any, key: str, dataset: Any, seed: int, notices: Notices) -> Any:
    """Adapt a `Sampler`, or its class with some of its arguments. Return anything else as it is."""
    kind: Any = given.func if isinstance(given, partial) else given
    is_class = inspect.isclass(kind) and issubclass(kind, Sampler)
    if not (is_class or isinstance(given, Sampler)) or _is_a_function_already(given, is_class):
        return given
    if issubclass(kind if is_class else type(given), DistributedSampler):
        raise Refusal(
            f"data.{key} is a DistributedSampler, but the run itself shuffles the samples and "
            "shares them among the ranks. Leave it out."
        )
    reseed, before = partial(seed_host, derive(seed, "torch sampler")), generator_states()
    try:
        reseed()
        sampler = _built(given, key, dataset) if is_class else given
        if not isinstance(sampler, Sized):
            raise Refusal(
                f"{type(sampler).__name__} has no __len__, so an epoch might never end. Give it "
                "one, and make it yield that many items."
            )
        return EpochSampler(sampler, reseed, notices)
    finally:
        set_generator_states(before)  # or the data would seem to depend on the seed


def _is_a_function_already(given: Any, is_class: bool) -> bool:
    """Tell whether a sampler, or its class, is itself written to take the run's three arguments."""
    if not is_class:
        return callable(given)
    return can_take(given, 0, 0, 0) and (
        "epoch" in signature_of(given) or not can_take(given, 0, 0)
    )


def _built(make: Any, key: str, dataset: Any) -> Any:
    """Build a sampler, with the training set if it still lacks one argument."""
    if can_take(make):
        return make()
    if can_take(make, dataset):
        return make(dataset)
    raise Refusal(
        f"data.{key} needs more arguments than the dataset. Give the others, or give a sampler "
        "that is built already."
    )
