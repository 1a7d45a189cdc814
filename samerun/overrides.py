"""Python's keyword arguments as Hydra's overrides."""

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
    """The keys come first, so that `words` can change or sweep what they have added."""
    assignments = [pair for key in keys for pair in _assignments(key, _plain(keys[key], undo))]
    lines = [f"{'++' * isinstance(value, dict)}{key}={_text(value)}" for key, value in assignments]
    command = Command.read([*lines, *words])
    command.program = []
    command.replaced = [key for key, value in assignments if isinstance(value, dict)]
    return command


def _assignments(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not _is_whole(key, value):
        for name, part in value.items():
            yield from _assignments(f"{key}.{name}", part)
    else:
        yield key, value


def _is_whole(key: str, value: dict[str, Any]) -> bool:
    """Whether it replaces that part of the config. Any other dict changes keys within it."""
    train = value.get("train")
    is_new_data = key == "data" and isinstance(train, dict) and "_target_" in train
    return "_target_" in value or is_new_data or key == "optimizers"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_text(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if not isinstance(value, str):
        return {"None": "null", "True": "true", "False": "false"}.get(repr(value), repr(value))
    is_bare = re.fullmatch(r"[\w./-]+", value, re.ASCII) and parse_override(f"a={value}").value()
    return value if is_bare == value else QuotedString(value, Quote.single).with_quotes()


def _plain(value: Any, undo: ExitStack) -> Any:
    """A bare class is built, and a bare function is called by the run."""
    if isinstance(value, Mapping):
        return {
            key: _target(part, undo) if key == "_target_" else _plain(part, undo)
            for key, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(part, undo) for part in value]
    if inspect.isclass(value):
        return {"_target_": _target(value, undo)}
    if inspect.isroutine(value):
        return {"_target_": _target(value, undo), "_partial_": True}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise Refusal(
        f"a config holds how to build things, and got a {type(value).__name__} that is built "
        'already. Give its class and arguments, as in {"_target_": Net, "width": 32}.'
    )


def _target(target: Any, undo: ExitStack) -> str:
    if isinstance(target, str):
        return target
    if not (inspect.isclass(target) or inspect.isroutine(target)):
        raise Refusal(f"a `_target_` is a class, a function or its name, and {target!r} is none.")
    module, path = target.__module__, target.__qualname__
    if "<" not in path and module != "__main__":
        return f"{module}.{path}"
    # Defined in a script, a notebook or a function: `__main__` has it for as long as this runs.
    name = target.__name__
    if name == "<lambda>":
        raise Refusal("a run's config names its functions, and a lambda has no name. Use def.")
    set_until_undone(sys.modules["__main__"], name, target, undo)
    return f"__main__.{name}"
