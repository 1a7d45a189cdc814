"""The default sweeper, which runs every combination of the swept values.

It replaces Hydra's basic sweeper, which composes every job twice and ends at the first failure.
"""

import itertools
import math
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobStatus

from app.errors import Refusal
from app.sweeps.batch_script import check_script_text
from app.sweeps.planning import checked_jobs, frozen_code, run_all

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
    with frozen_code(sweeper.task_function, checked_jobs(sweeper, jobs) if is_queued else []):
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
    axes = {o.get_key_element(): _choices(o) for o in parser.parse_overrides(lines)}
    if math.prod(map(len, axes.values())) > MAX_JOBS:
        raise Refusal(f"this sweep has more than {MAX_JOBS} jobs. Split it into several.")
    jobs = [list(job) for job in itertools.product(*axes.values())]
    if not jobs:
        raise Refusal("this sweep has no jobs. Give every swept key at least one value.")
    return jobs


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
