"""The one place that recognises optional methods, of a dataset, task, optimizer or callback."""

import difflib
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

CALLBACK_METHODS = ("on_start", "on_step", "on_validation", "on_log", "on_end")
TRAINING_HOOKS = tuple(
    f"{when}_{what}" for what in ("training", "epoch", "step") for when in ("before", "after")
)
# A helper of the user's own may have one of these names, so the parameters must match too.
PARAMETERS = {
    "get_sample": ("index", "seed"),
    "get_batch": ("indices", "seeds"),
    "keep_open": ("shards",),
    **dict.fromkeys((*TRAINING_HOOKS, "before_split", "after_split"), ("model", "progress")),
    "batch_loss": ("outputs",),
    "setup": ("model", "run"),
    "configure_optimizers": ("model",),
    "predict": ("model", "batch"),
    "describe": ("indices", "predictions"),
    "train": (),
    "eval": (),
}
# Those that run alike on every rank, and so may keep state anywhere.
TASK_METHODS = (*TRAINING_HOOKS, "batch_loss")
_EMPTY = inspect.Parameter.empty


def optional_method(owner: object, name: str) -> Callable[..., Any] | None:
    """The method, if `owner` has it and means it for samerun."""
    # A wrapper may pass unknown names on to its dataset, whose samples lack the wrapper's work.
    is_reader = name in ("get_sample", "get_batch")
    if not hasattr(type(owner) if is_reader else owner, name):
        return None
    method: Callable[..., Any] = getattr(owner, name)
    if name == "set_epoch":  # whose name alone is the convention
        return method if can_take(method, 0) else None
    if name not in PARAMETERS:
        return method
    expected = PARAMETERS[name]
    if name in ("batch_loss", "predict") and takes_progress(method, after=len(expected)):
        expected += ("progress",)
    if not can_take(method, *expected):
        return None
    parameters = list(inspect.signature(method).parameters.values())
    if name == "predict":  # which only mode=predict asks for
        is_ours = True
    elif not is_reader:
        # One that ignores an argument may call it `_`.
        pairs = zip(parameters, expected, strict=False)
        is_ours = all(given.name == ours or given.name.startswith("_") for given, ours in pairs)
    elif not _has_getitem(owner):
        is_ours = True  # there is no other way to read
    else:
        second = next((p.name for p in parameters[1:2] if p.default is _EMPTY), "")
        if name == "get_sample":
            is_ours = second == "seed" and len(parameters) == 2
        else:
            is_named = [p.name for p in parameters[:2]] == list(expected)
            is_ours = is_named or "seed" in second or second.startswith("_")
    return method if is_ours else None


def shard_files_of(dataset: object) -> list[Any]:
    """Empty unless the attribute is a list of paths."""
    files = getattr(dataset, "shard_files", None)
    are_paths = isinstance(files, list) and all(isinstance(f, str | os.PathLike) for f in files)
    return list(files or []) if are_paths else []


def is_lightning_module(value: object) -> bool:
    """Without importing Lightning, under either of its names."""
    return any(kind.__name__ == "LightningModule" for kind in type(value).__mro__)


def _has_getitem(dataset: object) -> bool:
    """That of torch's `Dataset` only raises."""
    getitem = getattr(type(dataset), "__getitem__", None)
    origin = getattr(getitem, "__module__", None), getattr(getitem, "__qualname__", None)
    return getitem is not None and origin != ("torch.utils.data.dataset", "Dataset.__getitem__")


def is_passed_over(owner: object, name: str) -> bool:
    """Whether a method could take samerun's arguments, and only their names speak against it."""
    could_be = can_take(getattr(type(owner), name, None), owner, *PARAMETERS[name])
    return could_be and optional_method(owner, name) is None


def uncalled_methods(task: object) -> Iterator[str]:
    """Notices for those that may have been meant as hooks."""
    for name in dir(task):
        nearest = difflib.get_close_matches(name, TASK_METHODS, n=1, cutoff=0.85)
        if not nearest or name.startswith("_") or not callable(getattr(task, name)):
            continue
        if name not in TASK_METHODS:
            yield f"the task's {name} is not called by the run, as {nearest[0]} would be"
        elif optional_method(task, name) is None:
            expected = ", ".join(PARAMETERS[name])
            yield f"the task's {name} is not called by the run, as it does not take ({expected})"


def can_take(function: Any, *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    """Empty for a built-in that does not say."""
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def takes_progress(function: Any, after: int) -> bool:
    """Whether `progress`, without a default, follows that many other parameters."""
    required = [name for name, p in parameters_of(function).items() if p.default is _EMPTY]
    return required[after : after + 1] == ["progress"]
