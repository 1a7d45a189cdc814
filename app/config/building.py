"""Builds objects from their configs. The user's classes and the built-in ones all go through it."""

from pathlib import Path
from typing import Any

from hydra.utils import instantiate

from app.config.own_package import describe_clash, users_app_in
from app.errors import Failure, Refusal, causes, describe, in_users_code

LEFTOVER_KEYS = (
    "A new `_target_` keeps the other keys of the option that it replaces. To drop them, put "
    "`override /{0}: null` in an experiment's defaults, or type {0}=null '+{0}={{_target_: ...}}'."
)


def build(key: str, node: dict[str, Any]) -> Any:
    """Instantiate the config `node`. An error names it by its config key, `key`."""
    try:
        return instantiate(node, _convert_="all")
    except Exception as error:
        raise build_error(key, error) from None


def import_target(key: str, target: str) -> Any:
    """Return the class or function that a `_target_` names, without calling it."""
    return build(key, {"_target_": target, "_partial_": True}).func


def build_callable(key: str, node: dict[str, Any], signature: str) -> Any:
    """Instantiate `node`, and refuse a result that is not callable.

    `signature` is only for the message, which says how the callable will be called.
    """
    built = build(key, node)
    if not callable(built):
        raise Refusal(
            f"{key} must be a callable {signature}, but its config built a {type(built).__name__}. "
            "For a function, add `_partial_: true`."
        )
    return built


def build_error(key: str, error: Exception) -> Exception:
    """Return the exception to raise when building the config at `key` has raised `error`.

    If the user's own code raised, it is a `Failure` with their traceback. Otherwise it is a
    one-line `Refusal` that suggests a fix.
    """
    chain = list(causes(error))
    for cause in chain:
        if isinstance(cause, Refusal):
            return cause
        is_from_app = isinstance(cause, ImportError) and str(cause.name).split(".")[0] == "app"
        if is_from_app and (theirs := users_app_in(Path.cwd())):
            return Refusal(
                f"cannot build {key}: {str(cause).rstrip('.')}. {describe_clash(theirs)}"
            )
    for cause in chain:
        if in_users_code(cause) or isinstance(cause, SyntaxError):
            return Failure(describe(cause))
    reason = str(chain[-1]).splitlines()[0].rstrip(".")
    if isinstance(chain[-1], ModuleNotFoundError):
        fix = "The module must be in the working directory, or be installed"
    elif "unexpected keyword argument 'predict'" in reason and key == "data":
        fix = (
            "Give the data class an attribute `predict`. A Lightning data module needs a "
            "predict_dataloader instead"
        )
    elif "unexpected keyword" in reason and key in ("scheduler", "task", "model", "data"):
        fix = f"Check its arguments. {LEFTOVER_KEYS.format(key)[:-1]}"
    elif "required positional argument" in reason:
        fix = (
            "Add the argument to its config. If samerun should call the `_target_` later, add "
            "`_partial_: true`"
        )
    else:
        fix = "Check its `_target_` and arguments"
    return Refusal(f"cannot build {key}: {reason}. {fix}.")
