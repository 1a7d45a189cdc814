"""A composed config turned into plain data that can be handed to other processes."""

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

Rung = int | Fraction  # a step, or a part of a job's length


@dataclass(frozen=True)
class Job:
    config: Config
    # The same config, but references to places stay unresolved. Runs are compared by this one,
    # so that moving the data does not look like a new experiment.
    portable: Config
    # `config` as the run folder shows it. In both, values from the environment stay references.
    shown: Config
    folder: Path
    overrides: list[str]
    # Where the command was typed, and so where the user's modules are.
    workdir: Path
    continue_command: str
    in_sweep: bool
    # Whether even a plain run gets a process of its own.
    isolated: bool
    config_dirs: list[Path]  # the user's
    definitions: Definitions
    code_store: Path  # where copies of the code are kept; a sweep's jobs share one
    stored_code: Path | None  # the copy that the job runs, instead of the current files
    # Of the folder's lock file, by which a folder that was deleted and made anew is told apart.
    lock_inode: int | None = None
    # Where a halving sweep pauses it. It becomes `train.stop_at` once the job knows its length.
    rung: Rung | None = None


def step_of(rung: Rung, total_steps: int) -> int:
    return min(rung, total_steps) if isinstance(rung, int) else math.ceil(rung * total_steps)


def resolved(composed: DictConfig) -> dict[str, Any]:
    tree = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], tree)


def unresolved(composed: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(composed))


def resolved_but_for_places(values: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """From a config as `resolved` and `unresolved` give it."""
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
