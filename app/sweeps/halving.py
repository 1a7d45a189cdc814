"""The sweeper for hydra/sweeper=halving, which runs successive halving over a grid.

The jobs pause at each rung, and only the best third goes on. The sweeper keeps no state but each
job's scores. A repeat judges every rung again, and so reaches the same winner however the sweep was
stopped.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from app import terminal
from app.config.command import key_of
from app.config.job import Rung
from app.core.distributed.allocation import allocation
from app.core.system.files import write_json
from app.errors import Failure, Refusal, suggest
from app.runner import Runner
from app.runs.halving import HALVING
from app.sweeps.grid import combinations, has_own_launcher
from app.sweeps.planning import PlannedJob, Sweep, unfinished
from app.sweeps.rungs import check_jobs, describe_rung, has_score, read_rungs, save_score, score_at

_REDUCTION_FACTOR = 3
_MOST_STARTS = 3  # of a job that is killed each time, before it has written anything


@dataclass(eq=False)
class _Setting:
    """A group of jobs that differ only in the keys of hydra.sweeper.over, such as their seed."""

    overrides: list[str]  # the swept overrides that these jobs share
    jobs: list[PlannedJob]
    value: float | None = None  # the mean at the latest rung, if every job has a score there

    @property
    def name(self) -> str:
        return " ".join(self.overrides) or "the only setting"

    def record(self) -> dict[str, Any]:
        """Return this setting's entry in halving.json."""
        folders = [entry.job.folder.name for entry in self.jobs]
        return {"overrides": self.overrides, "jobs": folders, "value": self.value}


def sweep(sweeper: Any, arguments: list[str]) -> None:
    if not has_own_launcher(sweeper) or allocation():
        raise Refusal(
            "hydra/sweeper=halving starts its jobs itself, from one process. Use "
            "hydra/launcher=local or hydra/launcher=slurm, without srun or torchrun."
        )
    runner: Runner = sweeper.task_function
    rungs = read_rungs(sweeper.rungs)
    over = [sweeper.over] if isinstance(sweeper.over, str) else list(sweeper.over or [])
    halve = partial(_halve, rungs, over)
    with sweeper.launcher.open(combinations(sweeper, arguments), 0, halve) as opened:
        halve(opened, runner)


def _halve(rungs: list[Rung], over: list[str], sweep: Sweep, runner: Runner) -> None:
    """Run and rank the settings rung by rung, and leave the verdict in `runner.verdict`."""
    check_jobs(sweep.planned, rungs)
    runner.folders += [entry.job.folder for entry in sweep.planned]
    over = _read_over(set(over), sweep.planned)
    settings, config = _group_by_setting(sweep.planned, over), sweep.planned[0].job.config
    sign = -1 if config.goal == "max" else 1
    file = Path(str(runner.sweep_folder)) / HALVING
    rounds: list[dict[str, Any]] = []
    failed: set[Path] = set()
    for rung in [*rungs, None]:
        entries = [entry for setting in settings for entry in setting.jobs]
        running = "1 setting runs" if len(settings) == 1 else f"{len(settings)} settings run"
        terminal.say(f"\n{running} to {describe_rung(rung)}", "bold")
        failed |= _run_to_rung(rung, entries, sweep, runner)
        for setting in settings:
            scores = [None if e.job.folder in failed else score_at(rung, e) for e in setting.jobs]
            setting.value = None if None in scores else fmean(s for s in scores if s is not None)
        # The sort is stable, so of equal settings the earlier in the grid comes first.
        ranked = sorted(settings, key=lambda s: math.inf if s.value is None else sign * s.value)
        places = math.ceil(len(settings) / _REDUCTION_FACTOR) if rung else 1
        best = [setting for setting in ranked[:places] if setting.value is not None]
        objective = _shared_objective(entries)
        _print_standings(ranked, len(best), objective, "goes on" if rung else "wins")

        standings = [s.record() | {"goes_on": n < len(best)} for n, s in enumerate(ranked)]
        rounds.append({"rung": describe_rung(rung), "settings": standings})
        winner = best[0].record() if best and rung is None else None
        write_json(file, {"objective": objective, "over": over, "rounds": rounds, "winner": winner})
        settings = [setting for setting in settings if setting in best]
        if not settings:
            runner.verdict = Failure(
                f"error: there is no winner, since no setting has a finite {objective} at "
                f"{describe_rung(rung)}."
            )
            break
    else:
        runner.verdict = f"winner: {best[0].name}, with {objective} {best[0].value:.4g}"
    runner.finished += [entry.job.folder not in failed for entry in sweep.planned]


def _read_over(over: set[str], planned: list[PlannedJob]) -> list[str]:
    """Check hydra.sweeper.over, and return the keys that a setting's score is averaged over."""
    keys = {key for entry in planned for key in entry.composition.swept_keys()}
    if unswept := over - keys - {"seed"}:
        key = min(unswept)
        raise Refusal(f"hydra.sweeper.over names {key}, which is not swept. {suggest(key, keys)}")
    for key in sorted(key for key in keys - over if key.endswith("fold")):
        terminal.notice(
            f"the values of {key} compete with each other; to judge a setting by its mean over "
            f"them, add hydra.sweeper.over=[seed,{key}]"
        )
    return sorted(over)


def _group_by_setting(planned: list[PlannedJob], over: list[str]) -> list[_Setting]:
    settings: dict[tuple[str, ...], _Setting] = {}
    for entry in {entry.job.folder: entry for entry in planned}.values():
        swept = set(entry.composition.swept_keys()) - set(over)
        lines = [line for line in entry.job.overrides if key_of(line) in swept]
        settings.setdefault(tuple(lines), _Setting(lines, [])).jobs.append(entry)
    return list(settings.values())


def _run_to_rung(
    rung: Rung | None, entries: list[PlannedJob], sweep: Sweep, runner: Runner
) -> set[Path]:
    """Run the jobs to the rung and save their scores. Return the folders of those that failed."""
    runner.rung = rung
    unscored = [entry.until(rung) for entry in entries if not (rung and has_score(rung, entry))]
    to_run = unscored
    for _ in range(_MOST_STARTS):
        if to_run:
            sweep.run(to_run)
        not_arrived = [entry for entry in unfinished(unscored) if not entry.has_finished()]
        to_run = [
            entry for entry in not_arrived if _left_no_word(entry) and sweep.was_killed(entry)
        ]
    for entry in to_run:
        error = f"error: it was killed {_MOST_STARTS} times before it had built its model."
        entry.folder.update_result(status="failed", error=error, overrides=entry.job.overrides)
    # Judging without a job that was only stopped would reward those that happened to be first.
    stopped = [
        e for e in not_arrived if e.folder.result().get("status") not in ("failed", "running")
    ]
    if stopped:
        raise Failure(
            f"error: {len(stopped)} of the jobs stopped before {describe_rung(rung)}, so the "
            f"settings cannot be compared yet. To continue: {entries[0].job.continue_command}"
        )
    failed = {entry.job.folder for entry in not_arrived}
    for entry in unscored:
        if rung and entry.job.folder not in failed:
            save_score(rung, entry)
    return failed


def _left_no_word(entry: PlannedJob) -> bool:
    """Tell whether a job that has not reached its rung is still as it was before it started."""
    return entry.folder.result().get("status") in (None, "paused")


def _shared_objective(entries: list[PlannedJob]) -> str:
    """Return the name of the objective that all the jobs report. Refuse if they differ.

    It is read from the results, because a job settles it only once it knows its data. Without a
    `val` split, for example, it is train/loss.
    """
    names = {name for entry in entries if (name := entry.folder.result().get("objective"))}
    if len(names) > 1:
        raise Refusal(
            f"halving cannot compare {' with '.join(sorted(names))}. Give all jobs one `objective`."
        )
    return str(min(names, default=entries[0].job.config.objective))


def _print_standings(ranked: list[_Setting], places: int, objective: str, fate: str) -> None:
    """Print the ranked settings as a table, with `fate` beside the first `places` of them."""
    rows = []
    for place, setting in enumerate(ranked):
        value = "none" if setting.value is None else f"{setting.value:.4g}"
        rows.append([setting.name, value, fate if place < places else ""])
    has_seeds = any(len(setting.jobs) > 1 for setting in ranked)
    terminal.say("")
    terminal.table(["setting", f"mean {objective}" if has_seeds else objective, ""], rows)
