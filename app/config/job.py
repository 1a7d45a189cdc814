"""A job is a composed config turned into plain data, which can be handed to other processes."""

import copy
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from app.config.definitions import Definitions
from app.config.schema import Config, flatten

# Where a halving sweep pauses a job: at a step, or at a fraction of the job's total steps.
Rung = int | Fraction


@dataclass(frozen=True)
class Job:
    """Everything that a process needs to carry out one run, alone or as part of a sweep."""

    config: Config
    # The same config, but references to `paths` and `data.root` stay unresolved. Runs are compared
    # by this one, so that moving the data does not look like a new experiment.
    portable: Config
    # The config as it is written to the run folder. Here and in `portable`, values from the
    # environment stay `${oc.env:...}` references.
    shown: Config
    folder: Path
    overrides: list[str]
    # Where the command was typed, and so where the user's modules are.
    workdir: Path
    continue_command: str
    in_sweep: bool
    # Whether the job gets a process of its own even under strategy=none.
    isolated: bool
    config_dirs: list[Path]  # the user's config folders
    config_files: list[Path]  # the files in those folders that the job has chosen
    definitions: Definitions
    code_store: Path  # where copies of the code are kept; a sweep's jobs share one
    stored_code: Path | None  # the copy that the job runs, instead of the current files
    # The inode of the folder's lock file. It shows if the folder was deleted and created again.
    lock_inode: int | None = None
    is_named: bool = False  # whether the command itself names the folder
    # Where a halving sweep pauses the job. It becomes `train.stop_at` once the length is known.
    rung: Rung | None = None
    # The overrides that a subclass of the Lightning task would ignore, once it proves to be one.
    optimizer_overrides: tuple[str, ...] = ()


def step_of(rung: Rung, total_steps: int) -> int:
    """Return the step at which a job of `total_steps` steps reaches `rung`."""
    return min(rung, total_steps) if isinstance(rung, int) else math.ceil(rung * total_steps)


def step_in_run(rung: Rung, result: dict[str, Any]) -> int | None:
    """Return the step of a stored run's `rung`, or None before the run knows its length.

    A script's length is never certain, so only a fraction is taken of its `planned_steps`.
    """
    if result.get("total_steps") is not None:
        return step_of(rung, result["total_steps"])
    if "planned_steps" not in result:
        return None
    if isinstance(rung, int):
        return rung
    return step_of(rung, result["planned_steps"]) if result["planned_steps"] else None


def resolved(composed: DictConfig) -> dict[str, Any]:
    """Return the config as plain dicts and lists, with its interpolations resolved."""
    tree = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], tree)


def unresolved(composed: DictConfig) -> dict[str, Any]:
    """Return the config as plain dicts and lists, with its interpolations left as written."""
    return cast(dict[str, Any], OmegaConf.to_container(composed))


def resolved_except_paths(values: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """Return the resolved config, but leave references to `paths` and `data.root` unresolved.

    `values` and `written` are the same config, as `resolved` and `unresolved` return it.
    """
    if not re.search(r"\$\{.*(paths|root)", repr(written)):
        return copy.deepcopy(values)
    paths = copy.deepcopy(values["paths"])
    masked = OmegaConf.create(written)
    for key in flatten(paths, "paths."):
        OmegaConf.update(masked, key, rf"\${{{key}}}", merge=False)
    if "root" not in masked.data:
        return resolved(masked) | {"paths": paths}
    root = resolved(masked.data)["root"]
    masked.data.root = r"\${data.root}"
    tree = resolved(masked)
    return tree | {"paths": paths, "data": tree["data"] | {"root": root}}
