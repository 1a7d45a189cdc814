"""The one door through which a config becomes objects, the user's and the built-ins alike."""

import sys
from pathlib import Path
from typing import Any

from hydra.utils import instantiate

from app.config.schema import Config, flatten
from app.errors import Failure, Refusal, causes, describe, in_users_code
from app.runtime.seeding import seed_host

_COMPONENTS = ("task", "data", "model", "optimizer", "parameter_groups", "scheduler")


def import_targets(config: Config, workdir: Path) -> None:
    """Import the user's modules before anything is seeded for building.

    A module that draws or seeds on import would otherwise do so in a sweep's first job alone.
    """
    # `python -m` does this by itself, but a console script does not.
    if str(workdir) not in sys.path:
        sys.path.insert(0, str(workdir))
    seed_host(0)
    used = [*_COMPONENTS, *["callbacks"] * (config.mode == "train")]
    for key, target in flatten({name: getattr(config, name) for name in used}).items():
        if key.endswith("._target_"):
            build(key.removesuffix("._target_"), {"_target_": target, "_partial_": True})


def build(key: str, node: dict[str, Any]) -> Any:
    try:
        return instantiate(node, _convert_="all")
    except Exception as error:
        raise _explained(key, error) from None


def build_callable(key: str, node: dict[str, Any], signature: str) -> Any:
    built = build(key, node)
    if not callable(built):
        raise Refusal(
            f"{key} must be a callable {signature}, and its config built a "
            f"{type(built).__name__}. For a function, add `_partial_: true`."
        )
    return built


def _explained(key: str, error: Exception) -> Exception:
    """The user's own traceback if their code raised, and otherwise one line."""
    wrapped = list(causes(error))
    for cause in wrapped:
        if isinstance(cause, Refusal):
            return cause
    for cause in wrapped:
        if in_users_code(cause) or isinstance(cause, SyntaxError):
            return Failure(describe(cause))
    reason = str(wrapped[-1]).splitlines()[0].rstrip(".")
    if isinstance(wrapped[-1], ModuleNotFoundError):
        fix = "`_target_` is imported from the working directory or an installed package"
    elif "required positional argument" in reason:
        fix = "Add that to its config or, if `_target_` is a function, `_partial_: true`"
    else:
        fix = "Check its `_target_` and arguments"
    return Refusal(f"cannot build {key}: {reason}. {fix}.")
