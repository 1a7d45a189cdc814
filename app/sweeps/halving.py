"""hydra/sweeper=halving: a grid whose jobs pause at each rung, where the best third goes on.

It keeps no state but each job's scores. A repeat judges every rung again, and so reaches the same
winner however the sweep was stopped.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from app import terminal
from app.config.job import Rung
from app.core.distributed.allocation import allocation
from app.core.system.files import write_json
from app.errors import Failure, Refusal, suggest
from app.runner import Runner
from app.runs.halving import HALVING
from app.sweeps.composing import key_of
from app.sweeps.grid import combinations, has_own_launcher
from app.sweeps.planning import Planned, Sweep, unfinished
from app.sweeps.rungs import check_jobs, describe, has_score, keep_score, read_rungs, score_at

_ONE_IN = 3


@dataclass
class _Setting:
    """Jobs that differ only in the keys of hydra.sweeper.over, such as their seed."""

    overrides: list[str]  # the swept ones
    jobs: list[Planned]
    value: float | None = None  # the mean at the last rung, if every job has a score there

    @property
    def name(self) -> str:
        return " ".join(self.overrides) or "the only setting"

    def record(self) -> dict[str, Any]:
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
    with sweeper.launcher.open(combinations(sweeper, arguments), 0) as opened:
        check_jobs(opened.planned, rungs)
        runner.folders += [entry.job.folder for entry in opened.planned]
        _halve(opened, rungs, _read_over(sweeper.over, opened.planned), runner)


def _halve(sweep: Sweep, rungs: list[Rung], over: list[str], runner: Runner) -> None:
    settings, config = _settings(sweep.planned, over), sweep.planned[0].job.config
    sign = -1 if config.goal == "max" else 1
    file = Path(str(runner.sweep_folder)) / HALVING
    rounds: list[dict[str, Any]] = []
    failed: set[Path] = set()
    for rung in [*rungs, None]:
        entries = [entry for setting in settings for entry in setting.jobs]
        terminal.say(f"\n{_count(settings)} to {describe(rung)}", "bold")
        failed |= _bring_to(rung, entries, sweep, runner)
        for setting in settings:
            scores = [None if e.job.folder in failed else score_at(rung, e) for e in setting.jobs]
            setting.value = None if None in scores else fmean(s for s in scores if s is not None)
        # The sort is stable, so of equal settings the earlier in the grid comes first.
        ranked = sorted(settings, key=lambda s: math.inf if s.value is None else sign * s.value)
        places = math.ceil(len(settings) / _ONE_IN) if rung else 1
        best = [setting for setting in ranked[:places] if setting.value is not None]
        objective = _objective(entries)
        _show(ranked, len(best), objective, "goes on" if rung else "wins")

        standings = [s.record() | {"goes_on": n < len(best)} for n, s in enumerate(ranked)]
        rounds.append({"rung": describe(rung), "settings": standings})
        winner = best[0].record() if best and rung is None else None
        write_json(file, {"objective": objective, "over": over, "rounds": rounds, "winner": winner})
        settings = [setting for setting in settings if any(setting is each for each in best)]
        if not settings:
            runner.verdict = Failure(
                f"error: there is no winner, since no setting has a finite {objective} at "
                f"{describe(rung)}."
            )
            break
    else:
        runner.verdict = f"winner: {best[0].name}, with {objective} {best[0].value:.4g}"
    runner.finished += [entry.job.folder not in failed for entry in sweep.planned]


def _read_over(given: Any, planned: list[Planned]) -> list[str]:
    over = {given} if isinstance(given, str) else set(given or [])
    keys = {key for entry in planned for key in entry.composition.swept_keys()}
    for key in sorted(over - keys - {"seed"}):
        raise Refusal(f"hydra.sweeper.over names {key}, which is not swept. {suggest(key, keys)}")
    for key in sorted(key for key in keys - over if key.endswith("fold")):
        terminal.notice(
            f"the values of {key} compete with each other; to judge a setting by its mean over "
            f"them, add hydra.sweeper.over=[seed,{key}]"
        )
    return sorted(over)


def _settings(planned: list[Planned], over: list[str]) -> list[_Setting]:
    settings: dict[tuple[str, ...], _Setting] = {}
    for entry in {entry.job.folder: entry for entry in planned}.values():
        swept = set(entry.composition.swept_keys()) - set(over)
        lines = [line for line in entry.job.overrides if key_of(line) in swept]
        settings.setdefault(tuple(lines), _Setting(lines, [])).jobs.append(entry)
    return list(settings.values())


def _bring_to(rung: Rung | None, entries: list[Planned], sweep: Sweep, runner: Runner) -> set[Path]:
    """Returns the folders of the jobs that failed on the way."""
    runner.rung = rung
    unscored = [entry.until(rung) for entry in entries if not (rung and has_score(rung, entry))]
    if unscored:
        sweep.run(unscored)
    late = [entry for entry in unfinished(unscored) if not entry.has_finished()]
    # Judging without a job that was only stopped would reward those that happened to be first.
    if stopped := [e for e in late if e.folder.result().get("status") not in ("failed", "running")]:
        raise Failure(
            f"error: {len(stopped)} of the jobs stopped before {describe(rung)}, so none goes on "
            f"yet. To continue: {entries[0].job.continue_command}"
        )
    failed = {entry.job.folder for entry in late}
    for entry in unscored:
        if rung and entry.job.folder not in failed:
            keep_score(rung, entry)
    return failed


def _objective(entries: list[Planned]) -> str:
    """A job settles it once it knows its data, such as train/loss if there is no `val`."""
    names = {name for entry in entries if (name := entry.folder.result().get("objective"))}
    if len(names) > 1:
        raise Refusal(
            f"halving cannot compare {' with '.join(sorted(names))}. Give all jobs one `objective`."
        )
    return str(min(names, default=entries[0].job.config.objective))


def _show(ranked: list[_Setting], places: int, objective: str, fate: str) -> None:
    rows = [
        [each.name, "none" if each.value is None else f"{each.value:.4g}", fate * (place < places)]
        for place, each in enumerate(ranked)
    ]
    has_seeds = any(len(setting.jobs) > 1 for setting in ranked)
    terminal.say("")
    terminal.table(["setting", f"mean {objective}" if has_seeds else objective, ""], rows)


def _count(settings: list[_Setting]) -> str:
    return "1 setting runs" if len(settings) == 1 else f"{len(settings)} settings run"
