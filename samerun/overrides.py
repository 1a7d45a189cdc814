"""Turns the keyword arguments of `run` and `sweep` into Hydra overrides."""

import copy
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import BatchSampler, Sampler

from app.config.command import Command, parse_override
from app.core.notices import Notices
from app.core.optional_methods import can_take
from app.core.seeding import generator, seed_host
from app.errors import Refusal
from app.training.data.torch_samplers import as_sampler_function
from samerun.surroundings import set_until_undone

# The keys that hold an object, so that a function there can only be a factory.
_OBJECTS = re.compile(r"model|data(\.(train|val|test|predict))?|callbacks\.[^.]+")
# Each of these is one of a split's several sets, or else an argument of its one set.
_IN_A_SPLIT = re.compile(r"data\.(val|test|predict)\.[^.]+")
# The keys that hold something which the run calls. "data()" is the call of a data class.
_CALLABLES = re.compile(
    r"task|parameter_groups|data(\(\))?\.(collate|sampler|batch_sampler)"
    r"|(optimizers\.[^.]+\.)?(optimizer|scheduler)|optimizers\.[^.]+\.parameters"
)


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
        assignments += _assignments(key, _config_value(value, key, undo))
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


def _config_value(value: Any, key: str | None, undo: ExitStack) -> Any:
    """Convert a Python value to the dicts, lists and scalars that a config can hold.

    `key` is the value's place in the config, or None for an argument of a `functools.partial`.
    """
    if isinstance(value, Mapping):
        is_call = "_target_" in value  # its other keys are then arguments, and no keys of samerun's
        prefix = key and (f"{key}()" if is_call else key)
        return {
            name: _target_name(part, undo)
            if name == "_target_"
            else _config_value(part, prefix and f"{prefix}.{name}", undo)
            for name, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [_config_value(part, key and f"{key}[]", undo) for part in value]
    if isinstance(value, Sampler) and not callable(value):
        return _sampler_config(value)
    if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, partial):
        return _callable_config(value, key, undo)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    fix = 'Give its class and arguments, as in {"_target_": Net, "width": 32}'
    if isinstance(value, Tensor | np.ndarray):
        fix = "Give its numbers as a list, or make it within your code"
    where = key.replace("()", "").replace("[]", "") if key else "an argument of a partial"
    raise Refusal(
        f"{where} is a {type(value).__name__} that is built already, but a config can only say "
        f"how to build an object. {fix}."
    )


def _callable_config(value: Any, key: str | None, undo: ExitStack) -> dict[str, Any]:
    """Return the config of a class, a function or a `functools.partial` of either."""
    call = value if isinstance(value, partial) else partial(value)
    is_sampler = inspect.isclass(call.func) and issubclass(call.func, Sampler)
    if is_sampler and call is value and can_take(call):
        seed_host(0)
        return _sampler_config(call())  # its arguments may be tensors, which a config cannot hold
    node: dict[str, Any] = {"_target_": _target_name(call.func, undo)}
    if not _is_built(value, key):
        node["_partial_"] = True
    if call.args:
        node["_args_"] = _config_value(call.args, None, undo)
    return node | {name: _config_value(part, None, undo) for name, part in call.keywords.items()}


def _is_built(value: Any, key: str | None) -> bool:
    """Tell whether the config calls a class or a function at once, and holds its result."""
    if key is None:
        return False  # a partial's argument is passed on as it is
    if _OBJECTS.fullmatch(key):
        return True
    if not _CALLABLES.fullmatch(key):
        return inspect.isclass(value) or bool(_IN_A_SPLIT.fullmatch(key) and can_take(value))
    target = value.func if isinstance(value, partial) else value
    if not inspect.isclass(target):
        return key == "task" and can_take(value) and not can_take(value, "model", "batch")
    if issubclass(target, Optimizer | LRScheduler | Sampler) or isinstance(value, partial):
        return can_take(value)  # otherwise the run gives it the argument that it lacks
    return True


def _sampler_config(sampler: Sampler[Any]) -> dict[str, Any]:
    """Put a copy of a built sampler into `__main__`, and return a config that fetches it.

    Its name holds a hash of the first epochs that it draws, so another sampler is another
    experiment. The copy stays there after the run, for `resume=` and `Run.batch`.
    """
    sampler = copy.copy(sampler)  # the run replaces its generators
    if isinstance(sampler, BatchSampler):
        sampler.sampler = copy.copy(sampler.sampler)
    # The run itself judges a sampler that keeps state, by its setting of `safeguards`.
    draw = as_sampler_function(sampler, "sampler", None, seed=0, notices=Notices("off"))
    digest = hashlib.sha256()
    for epoch in range(2):
        seed_host(epoch)
        drawn = draw(None, epoch, generator(0, epoch))
        digest.update(repr([np.asarray(each).tolist() for each in drawn]).encode())
    name = f"{type(sampler).__name__}_{digest.hexdigest()[:12]}"
    setattr(sys.modules["__main__"], name, sampler)
    return {"_target_": "hydra.utils.get_object", "path": f"__main__.{name}"}


def _target_name(target: Any, undo: ExitStack) -> str:
    """Return the dotted name by which Hydra can find a class or a function."""
    if isinstance(target, str):
        return target
    if not (inspect.isclass(target) or inspect.isroutine(target)):
        raise Refusal(f"a `_target_` must be a class, a function or its name, not {target!r}.")
    module, path = target.__module__, target.__qualname__
    owner = target.__self__ if inspect.ismethod(target) else None
    if inspect.isclass(owner) and module != "__main__":
        # An inherited class method, such as `from_pretrained`, has the name of its base class.
        return f"{_target_name(owner, undo)}.{target.__name__}"
    if "<" not in path and module != "__main__":
        return f"{module}.{path}"
    # What is defined in a script, a notebook or a function cannot be imported by name. So it
    # becomes an attribute of `__main__` for the length of the run.
    name = target.__name__
    if name == "<lambda>":
        raise Refusal("a config stores functions by name, and a lambda has no name. Use def.")
    set_until_undone(sys.modules["__main__"], name, target, undo)
    return f"__main__.{name}"
