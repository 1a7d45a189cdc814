"""Build report.html, one file that opens offline, from web/ and a comparison's data."""

import json
import math
from importlib import resources
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from app.reports.comparison import Comparison
from app.reports.curves import MAX_POINTS, MIN_POINTS, POINTS_PER_PAGE, Curve
from app.reports.keys import as_text, natural_sort_key, setting, setting_texts
from app.reports.labels import short_keys, short_values
from app.reports.runs import Run
from app.runs.logs import training_losses

# These are joined into one module, so each sees what the others define.
_SCRIPTS = ["report.js", "filter.js", "means.js", "tables.js", "plots.js", "charts.js", "main.js"]


def page(comparison: Comparison, title: str) -> str:
    web = resources.files("app.reports") / "web"

    def read(name: str) -> str:
        return (web / name).read_text(encoding="utf-8")

    data = json.dumps(_page_data(comparison, title), separators=(",", ":"), allow_nan=False)
    return Template(read("page.html")).substitute(
        style=read("page.css"),
        # The data holds text that users wrote. With < escaped, it cannot close its <script> tag.
        data=data.replace("<", r"\u003c"),
        plotly=get_plotlyjs(),
        script="\n".join(map(read, _SCRIPTS)),
    )


def _page_data(comparison: Comparison, title: str) -> dict[str, Any]:
    """Return the JSON that the page's scripts read."""
    scored = comparison.ranked or comparison.readable
    objectives = [run.objective for run in scored] or [comparison.objective]
    losses = list(training_losses(dict.fromkeys(comparison.metrics)))
    metrics = list(dict.fromkeys([*objectives, *losses, *comparison.metrics]))
    keys = _describe_keys(comparison)
    curves = _Curves(comparison.runs, metrics)
    ranks = {run.label: rank for rank, run in enumerate(comparison.ranked)}
    groups = {run.label: n for n, group in enumerate(comparison.groups()) for run in group}
    # A job names its value of a key by the index into that key's list of values.
    indices = [{value["text"]: n for n, value in enumerate(key["values"])} for key in keys]
    jobs = []
    for run in comparison.runs:
        texts = zip(indices, setting_texts(run, comparison.swept), strict=True)
        best = run.best_metrics | {run.objective: run.best_value}
        job = {
            "folder": run.label,
            "status": run.status,
            "problem": run.problem,
            "step": run.step,
            "totalSteps": run.total_steps,
            "last": [run.metrics.get(name) for name in metrics],
            "bestStep": run.best_step,
            "best": [best.get(name) for name in metrics],
            "speed": run.samples_per_second,
            "samplesPerStep": run.samples_per_step,
            "wait": run.data_wait_fraction,
            "memory": run.peak_bytes,
            "values": [index_of[text] if run.settings else None for index_of, text in texts],
            "rank": ranks.get(run.label),
            "group": groups.get(run.label),
            "marks": comparison.marks(run),
            "version": comparison.version(run),
            "stale": comparison.stale.get(run.label, ""),
            "curves": curves.for_run(run),
        }
        jobs.append(job)
    # Steps would compare such jobs unfairly.
    varies_batch = len({run.batch_size for run in comparison.runs if run.batch_size}) > 1
    return {
        "title": title,
        "halving": _halving_summary(comparison),
        "metrics": metrics,  # the objective is the first
        "goal": scored[0].goal if len({(run.objective, run.goal) for run in scored}) == 1 else None,
        "losses": losses,
        "drawn": len(curves.metrics),
        "keys": keys,
        "showsFolders": comparison.needs_folders,
        "axis": "samples" if varies_batch else "steps",
        "showsBest": comparison.has_earlier_best(),
        "notes": comparison.version_notes,
        "steps": list(curves.steps),
        "jobs": jobs,
    }


def _halving_summary(comparison: Comparison) -> str:
    halving = comparison.halving
    if not halving or not any(run.status == "paused" for run in comparison.runs):
        return ""
    verdict = f"The winner is {halving.winner}." if halving.winner else "There is no winner yet."
    return (
        f"Successive halving, judged at {', '.join(halving.rungs)}. {verdict} A paused job "
        "shows its values from the step where it paused."
    )


def _describe_keys(comparison: Comparison) -> list[dict[str, Any]]:
    """Return each swept key with its short name and its distinct values, sorted."""
    keys = []
    for key, short in zip(comparison.swept, short_keys(comparison.swept), strict=True):
        found = [setting(run, key) for run in comparison.readable]
        distinct = {as_text(value): value for value in found}
        values = sorted(distinct.values(), key=_sort_key)
        shown = [
            {"text": as_text(value), "short": label, "number": value if _is_number(value) else None}
            for value, label in zip(values, short_values(values), strict=True)
        ]
        keys.append(
            {"name": key, "short": short, "isOver": key in comparison.over, "values": shown}
        )
    return keys


def _sort_key(value: Any) -> tuple[float, list[tuple[float, str]]]:
    return (value, []) if _is_number(value) else (math.inf, natural_sort_key(as_text(value)))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


class _Curves:
    """Divides the page's budget of points among the curves.

    If there are not enough points for all of them, the last metrics get no curves.
    """

    def __init__(self, runs: list[Run], metrics: list[str]) -> None:
        self.metrics: list[str] = []
        # Most curves have the same steps, so each list of steps is stored once, with an index.
        self.steps: dict[tuple[int, ...], int] = {}
        lengths: list[int] = []
        for name in metrics:
            lengths_with = lengths + [len(r.curves[name].steps) for r in runs if name in r.curves]
            if self.metrics and not _fits(lengths_with, MIN_POINTS):
                break
            lengths = lengths_with
            self.metrics.append(name)
        choices = range(MAX_POINTS, 0, -MIN_POINTS)
        self._points = next((n for n in choices if _fits(lengths, n)), MIN_POINTS)

    def for_run(self, run: Run) -> list[Any]:
        return [self._packed(run.curves[n]) if n in run.curves else None for n in self.metrics]

    def _packed(self, curve: Curve) -> tuple[int, list[float | None]]:
        """Thin a curve, and return the index of its steps with its values, rounded."""
        curve = curve.thinned(self._points)
        values = [float(f"{v:.6g}") if math.isfinite(v) else None for v in curve.values]
        return self.steps.setdefault(tuple(curve.steps), len(self.steps)), values


def _fits(lengths: list[int], max_points: int) -> bool:
    """Return whether curves of these lengths fit on the page, if each is cut to `max_points`."""
    return sum(min(length, max_points) for length in lengths) <= POINTS_PER_PAGE
