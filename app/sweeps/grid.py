"""The default sweeper, which runs every combination of the swept values.

It replaces Hydra's basic sweeper, which composes every job twice and ends at the first failure.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobStatus

from app.config.command import key_of
from app.errors import Refusal, suggest
from app.sweeps.batch_script import check_script_text
from app.sweeps.planning import checked_jobs, compose_all, frozen_code, run_all

MAX_JOBS = 1000


def sweep(sweeper: Any, arguments: list[str]) -> None:
    jobs = combinations(sweeper, arguments)
    if has_own_launcher(sweeper):
        run_all(sweeper.launcher, jobs)
        return
    sweeper.validate_batch_is_legal(jobs)
    is_queued = type(sweeper.launcher).__name__ == "SlurmLauncher"  # Hydra's submitit plugin
    if is_queued:
        check_script_text(sweeper.launcher.params)
    queued = checked_jobs(sweeper, compose_all(sweeper, jobs)) if is_queued else []
    with frozen_code(sweeper.task_function, queued):
        returns = sweeper.launcher.launch(jobs, initial_job_idx=0)
    for returned in returns:
        if returned.status != JobStatus.COMPLETED:
            _ = returned.return_value  # raises the job's error
        sweeper.task_function.folders.append(Path(returned.hydra_cfg.hydra.runtime.output_dir))


def has_own_launcher(sweeper: Any) -> bool:
    """Return whether the launcher is one of samerun's, which check jobs and report on them."""
    return type(sweeper.launcher).__module__ == type(sweeper).__module__


def combinations(sweeper: Any, arguments: list[str]) -> list[list[str]]:
    """Return the overrides of each job in the grid."""
    parser = OverridesParser.create(sweeper.hydra_context.config_loader)
    lines = [*(f"{key}={value}" for key, value in sweeper.params.items()), *arguments]
    choices = {o.get_key_element(): _choices(o) for o in parser.parse_overrides(lines)}
    zipped = _zipped_keys(sweeper.zip, choices)
    # An axis is a list of steps along it, and each step sets one key, or all the zipped ones.
    axes = []
    for key, own in choices.items():
        if key not in zipped[1:]:
            keys = zipped if key in zipped else [key]
            axes.append([{each: choices[each][n] for each in keys} for n in range(len(own))])
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise Refusal(f"this sweep has more than {MAX_JOBS} jobs. Split it into several.")
    jobs = [[ChainMap(*steps)[key] for key in choices] for steps in itertools.product(*axes)]
    if not jobs:
        raise Refusal("this sweep has no jobs. Give every swept key at least one value.")
    return jobs


def _zipped_keys(given: Any, choices: dict[str, list[str]]) -> list[str]:
    """Check hydra.sweeper.zip, and return its keys as they are written in `choices`."""
    if given is None:
        return []
    names = [] if isinstance(given, str) or not isinstance(given, Sequence) else list(given)
    names = list(dict.fromkeys(key_of(str(name)) for name in names))
    if len(names) < 2:
        raise Refusal(
            f"hydra.sweeper.zip={given} is not valid. List two swept keys or more, as in "
            "[dataloader.batch_size,optimizer.lr]."
        )
    written = {key_of(key): key for key in choices if not key.startswith("hydra")}
    for name in names:
        if name not in written:
            hint = suggest(name, written) if written else "Give it values."
            raise Refusal(f"hydra.sweeper.zip names {name}, which is not swept. {hint}")
    counts = {name: len(choices[written[name]]) for name in names}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise Refusal(f"hydra.sweeper.zip pairs values, but {listed}. Give each the same number.")
    return [written[name] for name in names]


def _choices(override: Override) -> list[str]:
    """Expand an override into one override for each value that it sweeps."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise Refusal(
            f"a grid needs a list of values, so it cannot sweep {override.input_line}. List the "
            "values, or choose a sweeper that samples them, such as hydra/sweeper=optuna."
        )
    values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    as_typed = {"True": "true", "False": "false"}
    return [f"{override.get_key_element()}={as_typed.get(value, value)}" for value in values]
