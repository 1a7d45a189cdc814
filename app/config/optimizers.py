"""Reads and checks the keys `optimizer`, `optimizers` and `train.updates`."""

import re
from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

from app.config.schema import Component, Config, has_target, require_target
from app.errors import Refusal, suggest


@dataclass(frozen=True)
class OptimizerEntry:
    """The config of one optimizer, with its parameters and its scheduler."""

    name: str | None  # None for the one that the key `optimizer` describes
    parameters: Any  # patterns, or the config of a callable (model) -> parameters or groups
    optimizer: Component
    scheduler: Component
    scheduler_interval: str | None
    every: int = 1  # the optimizer steps once in this many training steps

    def key(self, part: str) -> str:
        """Return the config key of this entry's field `part`, as the user would type it."""
        return part if self.name is None else f"optimizers.{self.name}.{part}"


def optimizer_entries(config: Config) -> list[OptimizerEntry]:
    """Return the entries of `optimizers` or, without any, one entry for the key `optimizer`.

    An entry that is set to null is left out.
    """
    shared: dict[str, Any] = {
        "scheduler": config.scheduler,
        "scheduler_interval": config.train.scheduler_interval,
    }
    if not config.optimizers:
        return [OptimizerEntry(None, config.parameter_groups, config.optimizer, **shared)]
    entries = []
    for name, node in config.optimizers.items():
        if node is not None:
            given = {key: value for key, value in node.items() if value is not None}
            entries.append(OptimizerEntry(name, **(shared | given)))
    return entries


def check_optimizers(config: Config) -> None:
    if config.optimizers:
        _check_entries(config)
    else:
        require_target("optimizer", config.optimizer)
    entries = optimizer_entries(config)
    for entry in entries:
        require_target(entry.key("scheduler"), entry.scheduler)
        if entry.scheduler_interval not in (None, "step", "epoch"):
            raise Refusal(
                f"scheduler_interval={entry.scheduler_interval} is not valid. Give step or epoch."
            )
    if not any(entry.every == 1 for entry in entries):
        raise Refusal(
            "some steps would have no optimizer. Leave out `every` for at least one optimizer."
        )
    if config.train.updates is not None:
        _check_updates(config.train.updates, [entry.name for entry in entries if entry.name])


def check_overrides(config: Config, written: dict[str, Any], overrides: list[str]) -> None:
    """Refuse an override of an optimizer key that this config does not use.

    A sweep over an unused `optimizer.lr` would run the same experiment again and again. `written`
    is the config before its interpolations are resolved.
    """
    check_lightning_keys(config, optimizer_overrides(written, overrides))
    if config.optimizers and (lines := _only_overrides_of(["optimizer"], written, overrides)):
        raise Refusal(
            f"{lines[0]} would have no effect, since `optimizers` replaces `optimizer`. Change a "
            f"key such as {optimizer_entries(config)[0].key('optimizer.lr')}."
        )


def optimizer_overrides(written: dict[str, Any], overrides: list[str]) -> list[str]:
    """Return the overrides that have an effect only if the run builds the optimizer itself."""
    keys = ["optimizer", "scheduler", "train.scheduler_interval"]
    return _only_overrides_of(keys, written, overrides)


def check_lightning_keys(config: Config, optimizer_overrides: list[str]) -> None:
    """Refuse the keys for optimizers under a Lightning task, whose module builds its own.

    For a subclass of that task, call this again once the task has been imported.
    """
    if not config.is_lightning():
        return
    reason = "the module's configure_optimizers builds the optimizer. Change a key of `model`"
    if config.optimizers or config.parameter_groups:
        raise Refusal(f"`optimizers` and parameter_groups would have no effect: {reason}.")
    if optimizer_overrides:
        raise Refusal(f"{optimizer_overrides[0]} would have no effect, since {reason}.")


def _only_overrides_of(keys: list[str], written: dict[str, Any], overrides: list[str]) -> list[str]:
    """Return the overrides of these keys, except of a key that an interpolation reads."""
    unread = [key for key in keys if not re.search(rf"\$\{{{key}\b", repr(written))]
    return [line for key in unread for line in overrides if re.match(rf"\+*{key}[.=]", line)]


def _check_entries(config: Config) -> None:
    if not isinstance(config.optimizers, dict):
        raise Refusal("`optimizers` must name each optimizer, as in `critic: {optimizer: ...}`.")
    if config.parameter_groups is not None:
        raise Refusal(
            "parameter_groups has no effect together with `optimizers`. Set it to null, and move "
            "its config to optimizers.NAME.parameters."
        )
    known = [field.name for field in fields(OptimizerEntry) if field.name != "name"]
    for name, node in config.optimizers.items():
        if node is None:
            continue
        key = f"optimizers.{name}"
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name) and isinstance(node, dict)):
            raise Refusal(
                f"{key} is not valid. An optimizer needs a name of letters, digits, _ and -, with "
                "the keys `parameters` and `optimizer` beneath it."
            )
        if unknown := sorted(map(str, node.keys() - known)):
            raise Refusal(f"there is no key '{key}.{unknown[0]}'. {suggest(unknown[0], known)}")
        require_target(f"{key}.optimizer", node.get("optimizer"))
        chosen = node.get("parameters")
        is_list = chosen and isinstance(chosen, list) and all(isinstance(p, str) for p in chosen)
        if not (is_list or has_target(chosen)):
            raise Refusal(
                f'{key}.parameters must be a list of patterns, such as ["{name}.*"], or the '
                "`_target_` of a callable (model) -> parameters."
            )
        if (every := node.get("every")) is not None and (type(every) is not int or every < 1):
            raise Refusal(f"{key}.every={every} is not valid. Give a count of steps, 1 or more.")


def _check_updates(updates: list[str], names: list[str]) -> None:
    if not names:
        raise Refusal("train.updates needs named optimizers. Define them in `optimizers`.")
    for update, count in Counter(updates).items():
        if update not in names:
            raise Refusal(
                f"train.updates: there is no optimizer '{update}'. {suggest(update, names)}"
            )
        if count > 1:
            raise Refusal(
                f"train.updates names {update} {count} times. Name it once, and give the other "
                f"optimizers `every: {count}`."
            )
    for name in names:
        if name not in updates:
            raise Refusal(f"optimizers.{name} would never be used. Add it to train.updates.")
