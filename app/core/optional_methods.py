"""Recognising the optional methods of a dataset, task, optimizer or callback, in one place."""

import difflib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

CALLBACK_METHODS = ("on_start", "on_step", "on_validation", "on_log", "on_end")
TRAINING_HOOKS = (
    "before_training",
    "after_training",
    "before_epoch",
    "after_epoch",
    "before_step",
    "after_step",
)
# These run when `.grad` holds the gradient of the whole batch. The last takes clipping's place.
GRADIENT_HOOKS = ("after_backward", "before_update", "clip_gradients")
# This one runs after an epoch's last step, and after its validation if it has one.
LATE_EPOCH_HOOK = "after_validated_epoch"
# This one runs after the last checkpoint. What it does to the weights reaches weights.pt alone.
LAST_WEIGHTS_HOOK = "before_last_weights"
# A helper of the user's own may have one of these names, so the parameters must match too.
PARAMETERS = {
    "get_sample": ("index", "seed"),
    "get_batch": ("indices", "seeds"),
    "collated_by_default": ("indices",),
    "keep_open": ("shards",),
    **dict.fromkeys((*TRAINING_HOOKS, "before_split", "after_split"), ("model", "progress")),
    **dict.fromkeys((*GRADIENT_HOOKS, LATE_EPOCH_HOOK, LAST_WEIGHTS_HOOK), ("model", "progress")),
    "make_update": ("progress", "update"),
    "take_manual_update": ("update",),
    "note_batch": ("batch",),
    "states_of_each_pass": (),
    "batch_loss": ("outputs",),
    "setup": ("model", "run"),
    "configure_optimizers": ("model",),
    "predict": ("model", "batch"),
    "describe": ("indices", "predictions"),
    "train": (),
    "eval": (),
}
# These methods of a task run alike on every rank, and so may keep state anywhere.
TASK_METHODS = (*TRAINING_HOOKS, "batch_loss")
_EMPTY = inspect.Parameter.empty


def optional_method(owner: object, name: str) -> Callable[..., Any] | None:
    """Return `owner`'s method of this name, or None if it has none that is meant for samerun.

    A method counts as meant for samerun if its signature fits the one in `PARAMETERS`.
    """
    # A method that reads samples must be on the class. A wrapper's `__getattr__` may forward it to
    # the inner dataset, whose samples lack the wrapper's transforms.
    is_reader = name in ("get_sample", "get_batch")
    if not hasattr(type(owner) if is_reader or name == "collated_by_default" else owner, name):
        return None
    method: Callable[..., Any] = getattr(owner, name)
    if name == "set_epoch":  # a common convention, with any name for its parameter
        return method if can_take(method, 0) else None
    if name not in PARAMETERS:
        return method
    expected = PARAMETERS[name]
    if name in ("batch_loss", "predict") and takes_progress(method, after=len(expected)):
        expected += ("progress",)
    if not can_take(method, *expected):
        return None
    parameters = list(inspect.signature(method).parameters.values())
    if name == "predict":  # only mode=predict asks for it, so any names will do
        is_ours = True
    elif not is_reader:
        # A method that ignores an argument may give it a name that starts with `_`.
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
    """Return the dataset's `shard_files` if that is a list of paths, and else an empty list."""
    files = getattr(dataset, "shard_files", None)
    are_paths = isinstance(files, list) and all(isinstance(f, str | os.PathLike) for f in files)
    return list(files or []) if are_paths else []


def is_lightning_module(value: object) -> bool:
    """Tell whether the value is a LightningModule of either package, without importing one."""
    return is_lightning_class(type(value), "LightningModule")


def is_lightning_class(kind: object, base: str) -> bool:
    """Tell whether this is a subclass of Lightning's class of that name, in either package."""
    packages = [sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    return isinstance(kind, type) and any(issubclass(kind, getattr(p, base, ())) for p in packages)


def _has_getitem(dataset: object) -> bool:
    """Tell whether the dataset has a `__getitem__`, other than `Dataset`'s, which only raises."""
    getitem = getattr(type(dataset), "__getitem__", None)
    origin = getattr(getitem, "__module__", None), getattr(getitem, "__qualname__", None)
    return getitem is not None and origin != ("torch.utils.data.dataset", "Dataset.__getitem__")


def is_passed_over(owner: object, name: str) -> bool:
    """Tell whether a method could take samerun's arguments, but is ignored for their names."""
    could_be = can_take(getattr(type(owner), name, None), owner, *PARAMETERS[name])
    return could_be and optional_method(owner, name) is None


def uncalled_methods(task: object) -> Iterator[str]:
    """Yield a notice for each method of the task that looks like a hook, but is never called."""
    for name in dir(task):
        nearest = difflib.get_close_matches(name, TASK_METHODS, n=1, cutoff=0.85)
        if not nearest or name.startswith("_") or not callable(getattr(task, name)):
            continue
        if name not in TASK_METHODS:
            yield f"the task's {name} is not called by the run; did you mean {nearest[0]}?"
        elif optional_method(task, name) is None:
            expected = ", ".join(PARAMETERS[name])
            yield f"the task's {name} is not called by the run, as it does not take ({expected})"


def can_take(function: Any, *arguments: object) -> bool:
    """Tell whether the function's signature accepts these positional arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def signature_of(function: Any) -> dict[str, inspect.Parameter]:
    """Return the function's parameters, or none for a built-in that has no signature."""
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def takes_progress(function: Any, after: int) -> bool:
    """Tell whether a required parameter `progress` follows `after` other required ones."""
    required = [name for name, p in signature_of(function).items() if p.default is _EMPTY]
    return required[after : after + 1] == ["progress"]
