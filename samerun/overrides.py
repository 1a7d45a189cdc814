"""Turns the keyword arguments of `run` and `sweep` into Hydra overrides."""

import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from app.config.command import Command, parse_override
from app.errors import Refusal
from samerun.surroundings import set_until_undone


def command_with(words: list[str], keys: dict[str, Any], undo: ExitStack) -> Command:
    """Return the command made of the keyword arguments `keys` and the command-line `words`.

    The keys come first, so that `words` can change or sweep what they have added. Classes and
    functions that have no importable name are put into `__main__` until `undo` is closed.

    Example:
        with ExitStack() as undo:  # the overrides are train.epochs=3 and seed=1
            command = command_with(["seed=1"], {"train": {"epochs": 3}}, undo)
    """
    assignments: list[tuple[str, Any]] = []
    for key, value in keys.items():
        assignments += _assignments(key, _config_value(value, undo))
    lines = []
    for key, value in assignments:
        prefix = "++" if isinstance(value, dict) else ""  # a dict may bring new keys
        lines.append(f"{prefix}{key}={_override_text(value)}")
    command = Command.read([*lines, *words])
    command.program = []
    command.replaced = [key for key, value in assignments if isinstance(value, dict)]
    return command


def _assignments(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts to dotted keys and values, except dicts that replace a config node."""
    if isinstance(value, dict) and not _replaces_node(key, value):
        for name, part in value.items():
            yield from _assignments(f"{key}.{name}", part)
    else:
        yield key, value


def _replaces_node(key: str, value: dict[str, Any]) -> bool:
    """Return whether the dict replaces the config under `key`, instead of changing keys in it."""
    train = value.get("train")
    is_new_data = key == "data" and isinstance(train, dict) and "_target_" in train
    return "_target_" in value or is_new_data or key == "optimizers"


def _override_text(value: Any) -> str:
    """Write a value in Hydra's override syntax."""
    if isinstance(value, dict):
        return (
            "{" + ",".join(f"{name}:{_override_text(part)}" for name, part in value.items()) + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(map(_override_text, value))}]"
    if not isinstance(value, str):
        return {"None": "null", "True": "true", "False": "false"}.get(repr(value), repr(value))
    # A string needs quotes unless Hydra reads it back unchanged: "1" would become a number.
    if re.fullmatch(r"[\w./-]+", value, re.ASCII) and parse_override(f"a={value}").value() == value:
        return value
    return QuotedString(value, Quote.single).with_quotes()


def _config_value(value: Any, undo: ExitStack) -> Any:
    """Convert a Python value to the dicts, lists and scalars that a config can hold.

    A class becomes a `_target_`, which the run builds. A function becomes a `_partial_`, which the
    run calls.
    """
    if isinstance(value, Mapping):
        return {
            key: _target_name(part, undo) if key == "_target_" else _config_value(part, undo)
            for key, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [_config_value(part, undo) for part in value]
    if inspect.isclass(value):
        return {"_target_": _target_name(value, undo)}
    if inspect.isroutine(value):
        return {"_target_": _target_name(value, undo), "_partial_": True}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise Refusal(
        f"a config says how to build an object, so it cannot hold a {type(value).__name__} that "
        "is built already. "
        'Give its class and arguments, as in {"_target_": Net, "width": 32}.'
    )


def _target_name(target: Any, undo: ExitStack) -> str:
    """Return the dotted name by which Hydra can find a class or a function."""
    if isinstance(target, str):
        return target
    if not (inspect.isclass(target) or inspect.isroutine(target)):
        raise Refusal(f"a `_target_` must be a class, a function or its name, not {target!r}.")
    module, path = target.__module__, target.__qualname__
    if "<" not in path and module != "__main__":
        return f"{module}.{path}"
    # What is defined in a script, a notebook or a function cannot be imported by name. So it
    # becomes an attribute of `__main__` for the length of the run.
    name = target.__name__
    if name == "<lambda>":
        raise Refusal("a config stores functions by name, and a lambda has no name. Use def.")
    set_until_undone(sys.modules["__main__"], name, target, undo)
    return f"__main__.{name}"
