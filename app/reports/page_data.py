"""A comparison as the JSON that the page's scripts read."""

import math
from typing import Any

from app.reports.comparison import Comparison
from app.reports.curves import MOST_POINTS, Curve
from app.reports.keys import natural, setting, text, texts
from app.reports.labels import short_keys, short_values
from app.reports.runs import Run
from app.runs.logs import training_losses

# In all curves together, at about eight bytes each.
_POINTS_A_PAGE = 400_000
_FEWEST_POINTS = 25


def page_data(comparison: Comparison, title: str) -> dict[str, Any]:
    scored = comparison.ranked or comparison.readable
    objectives = [run.objective for run in scored] or [comparison.objective]
    losses = list(training_losses(dict.fromkeys(comparison.metrics)))
    metrics = list(dict.fromkeys([*objectives, *losses, *comparison.metrics]))
    keys = _keys(comparison)
    curves = _Curves(comparison.runs, metrics)
    ranks = {run.label: rank for rank, run in enumerate(comparison.ranked)}
    groups = {run.label: n for n, group in enumerate(comparison.groups()) for run in group}
    places = [{value["text"]: n for n, value in enumerate(key["values"])} for key in keys]
    jobs = [
        _figures(run, metrics)
        | {
            "values": [
                place[value] if run.settings else None
                for place, value in zip(places, texts(run, comparison.swept), strict=True)
            ],
            "rank": ranks.get(run.label),
            "group": groups.get(run.label),
            "marks": comparison.marks(run),
            "version": comparison.version(run),
            "stale": comparison.stale.get(run.label, ""),
            "curves": curves.of(run),
        }
        for run in comparison.runs
    ]
    settings = {texts(run, comparison.swept) for run in comparison.readable}
    names = {run.settings["name"] for run in comparison.readable}
    return {
        "title": title,
        "halving": _of_halving(comparison),
        "metrics": metrics,  # the objective is the first
        "goal": scored[0].goal if len({(run.objective, run.goal) for run in scored}) == 1 else None,
        "losses": losses,
        "drawn": len(curves.metrics),
        "keys": keys,
        # The jobs of a sweep are known by their values, and other runs by their folders.
        "showsFolders": len(names) > 1 or len(settings) < len(comparison.readable) or not keys,
        "showsBest": comparison.has_other_best(),
        "notes": comparison.version_notes,
        "steps": list(curves.steps),
        "jobs": jobs,
    }


def _of_halving(comparison: Comparison) -> str:
    halving = comparison.halving
    if not halving or not any(run.status == "paused" for run in comparison.runs):
        return ""
    verdict = f"The winner is {halving.winner}." if halving.winner else "There is no winner yet."
    return (
        f"Successive halving, judged at {', '.join(halving.rungs)}. {verdict} Paused jobs have "
        "not gone on, and their values are of the step at which they paused."
    )


def _keys(comparison: Comparison) -> list[dict[str, Any]]:
    keys = []
    for key, short in zip(comparison.swept, short_keys(comparison.swept), strict=True):
        found = {text(value): value for value in (setting(r, key) for r in comparison.readable)}
        values = sorted(found.values(), key=_order)
        shown = [
            {"text": text(value), "short": label, "number": value if _is_number(value) else None}
            for value, label in zip(values, short_values(values), strict=True)
        ]
        keys.append(
            {"name": key, "short": short, "isOver": key in comparison.over, "values": shown}
        )
    return keys


def _order(value: Any) -> tuple[float, list[tuple[float, str]]]:
    return (value, []) if _is_number(value) else (math.inf, natural(text(value)))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _figures(run: Run, metrics: list[str]) -> dict[str, Any]:
    best = run.best_metrics | {run.objective: run.best_value}
    return {
        "folder": run.label,
        "status": run.status,
        "problem": run.problem,
        "step": run.step,
        "totalSteps": run.total_steps,
        "last": [run.metrics.get(name) for name in metrics],
        "bestStep": run.best_step,
        "best": [best.get(name) for name in metrics],
        "speed": run.samples_per_second,
        "wait": run.data_wait_fraction,
        "memory": run.peak_bytes,
    }


class _Curves:
    """Shares out the page's points. If they do not go round, the last metrics get no curves."""

    def __init__(self, runs: list[Run], metrics: list[str]) -> None:
        self.metrics: list[str] = []
        self.steps: dict[tuple[int, ...], int] = {}  # most curves have the steps of another
        lengths: list[int] = []
        for name in metrics:
            lengths_with = lengths + [len(r.curves[name].steps) for r in runs if name in r.curves]
            if self.metrics and not _fits(lengths_with, _FEWEST_POINTS):
                break
            lengths = lengths_with
            self.metrics.append(name)
        choices = range(MOST_POINTS, 0, -_FEWEST_POINTS)
        self._points = next((most for most in choices if _fits(lengths, most)), _FEWEST_POINTS)

    def of(self, run: Run) -> list[Any]:
        return [self._packed(run.curves[n]) if n in run.curves else None for n in self.metrics]

    def _packed(self, curve: Curve) -> tuple[int, list[float | None]]:
        curve = curve.thinned(self._points)
        values = [float(f"{v:.6g}") if math.isfinite(v) else None for v in curve.values]
        return self.steps.setdefault(tuple(curve.steps), len(self.steps)), values


def _fits(lengths: list[int], most: int) -> bool:
    return sum(min(length, most) for length in lengths) <= _POINTS_A_PAGE
