"""Sorts config keys into three kinds, which decide what may change when a run is continued."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from app.config.environment_values import digest
from app.config.schema import Config, config_to_dict, flatten


class KeyKind(Enum):
    """What a key of the config can change about a run."""

    EXPERIMENT = "experiment"  # decides what the run learns
    ROUNDING = "rounding"  # changes the results only through floating-point rounding
    EXECUTION = "execution"  # decides how and where the run is carried out


# A name stands for all the keys beneath it. What is not listed belongs to the experiment.
_KEYS_BY_KIND = {
    KeyKind.ROUNDING: [
        "precision",
        "cudnn",
        "channels_last",
        "compile",
        "threads",
        "strategy.low_precision",
    ],
    KeyKind.EXECUTION: [
        "mode",
        "name",
        "resume",
        "code",
        "imports",
        "safeguards",
        "strategy",
        "accelerator",
        "devices",
        "nodes",
        "paths",
        "data.root",
        "data.on_device",
        "data.predict",
        "data.predict_period",
        "dataloader.micro_batch_size",
        "dataloader.eval_batch_size",
        "dataloader.num_workers",
        "dataloader.pin_memory",
        "dataloader.prefetch_factor",
        "dataloader.persistent_workers",
        "dataloader.cache",
        "dataloader.cache_gigabytes",
        "train.validate_every",
        "train.checkpoint_every",
        "train.keep_every",
        "train.stop_at",
        "train.stall_seconds",
        "train.log_every",
        "train.max_bad_steps",
        "debug.anomaly",
        "callbacks",
        "logger",
        "tune",
        "profile",
        "replay",
    ],
}
MICRO_BATCH = "dataloader.micro_batch_size"
VALIDATE_EVERY = "train.validate_every"
# These keys belong to the experiment, but a run may be made longer when it is continued.
LENGTH = ("train.epochs", "train.max_steps")


@dataclass(frozen=True)
class Change:
    """One key that has different values in two configs."""

    key: str
    kind: KeyKind
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = ("null" if value is None else value for value in (self.before, self.after))
        return f"{self.key}: {before} -> {after}"

    def is_under(self, *names: str) -> bool:
        return is_under(self.key, names)


def changes(before: Config, after: Config, follows_validation: bool = False) -> list[Change]:
    """List the keys whose values differ between two configs, each with its kind.

    `follows_validation` is the field of that name in the run's result. It says that a scheduler
    waits for a plateau, which no config can show. How often the run validates is then part of the
    experiment.
    """
    pinned = _pinned(before) & _pinned(after)
    if follows_validation:
        pinned |= {VALIDATE_EVERY}
    old, new = _flat_values(before, pinned), _flat_values(after, pinned)
    for key in before.env_digests | after.env_digests:
        if kind_of(key) is KeyKind.EXPERIMENT and key in old and key in new:
            old[key], new[key] = _digest_of(key, old[key], before), _digest_of(key, new[key], after)
    return [
        Change(key, kind_of(key, pinned), old.get(key), new.get(key))
        for key in old | new
        # The reprs are compared too, because NaN differs from itself.
        if old.get(key) != new.get(key) and repr(old.get(key)) != repr(new.get(key))
    ]


def experiment_of(config: Config) -> str:
    """Return a string that is equal for configs of one experiment, whatever the run's length."""
    pinned = _pinned(config)
    values = sorted(_flat_values(config, pinned).items())
    kept = [(k, v) for k, v in values if kind_of(k, pinned) is KeyKind.EXPERIMENT]
    digests = [(k, _digest_of(k, v, config)) for k, v in kept if k not in LENGTH]
    return repr([(key, value) for key, value in digests if value != digest(None)])


def _digest_of(key: str, value: Any, config: Config) -> str:
    """Return the digest of a key's value.

    For a reference to the environment it is the stored digest, so that the reference can be
    compared with a value that is written out.
    """
    return config.env_digests.get(key) or digest(value)


def _pinned(config: Config) -> frozenset[str]:
    """Return the execution keys that affect the weights under this config.

    They count as keys of the experiment.
    """
    return frozenset([MICRO_BATCH] if config.exact else [])


def _flat_values(config: Config, pinned: frozenset[str]) -> dict[str, Any]:
    """Return the config's values by dotted key, in the form in which they are compared."""
    values = flatten(config_to_dict(config))
    if MICRO_BATCH in pinned and not config.script:  # a script's batch is not in its config
        values[MICRO_BATCH] = config.micro_batch_size(ranks=1)
    if config.optimizers:  # their order decides which of them gets a parameter
        values["optimizers"] = list(config.optimizers)
    return values


@functools.cache
def kind_of(key: str, pinned: frozenset[str] = frozenset()) -> KeyKind:
    """Return the kind of a dotted key. The keys in `pinned` count as part of the experiment."""
    if key in pinned:
        return KeyKind.EXPERIMENT
    for kind, names in _KEYS_BY_KIND.items():
        if is_under(key, names):
            return kind
    return KeyKind.EXPERIMENT


def is_under(key: str, names: Iterable[str]) -> bool:
    """Tell whether the dotted `key` is one of `names`, or is nested beneath one of them."""
    return any(key == name or key.startswith(f"{name}.") for name in names)
