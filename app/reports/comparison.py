"""Runs side by side: what varies among them, which are averaged, and which stand out."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from app.reports.keys import natural, setting, swept_keys, texts, varying_keys
from app.reports.runs import ENDED, Run
from app.reports.staleness import stale_runs
from app.reports.versions import tell_apart
from app.runs.halving import Halving

SEED = ("seed",)


class Comparison:
    def __init__(
        self, runs: list[Run], over: Sequence[str] = (), halving: Halving | None = None
    ) -> None:
        over = over or (halving.over if halving else ()) or SEED
        self.halving = halving
        self.runs = sorted(runs, key=lambda run: natural(run.label))
        self.readable = [run for run in self.runs if run.settings]
        self.over = tuple(over)
        self.keys = varying_keys(self.readable)
        swept = swept_keys(self.readable, self.keys, over)
        self.apart = [key for key in swept if key not in over]  # each value gets its own mean
        self.swept = self.apart + [key for key in over if key in swept]
        self.finished = [run for run in self.readable if run.status == "finished"]
        objectives = {run.objective for run in self.readable}
        self.objective = objectives.pop() if len(objectives) == 1 else "value"
        self.metrics = list(dict.fromkeys(name for run in self.runs for name in run.metrics))
        self.ranked = self._ranked()
        self._marks = self._mark()
        self.versions, self.version_notes = tell_apart(self._by_setting())
        self.stale = stale_runs(self.readable, self.versions)

    def values(self, run: Run) -> list[Any]:
        return [setting(run, key) if run.settings else "" for key in self.keys]

    def version(self, run: Run) -> str:
        return f"version {self.versions[run.label]}" if run.label in self.versions else ""

    def marks(self, run: Run) -> list[str]:
        marks = [*self._marks.get(run.label, []), self.version(run)]
        return [mark for mark in marks if mark] + ["stale"] * (run.label in self.stale)

    def groups(self) -> list[list[Run]]:
        """The finished runs that are averaged: of one setting, and of the same code and data."""
        groups: dict[tuple[str, ...], dict[tuple[str, ...], Run]] = {}
        for run in self.finished:
            if run.value is not None:
                group = groups.setdefault((*texts(run, self.apart), self.version(run)), {})
                group[texts(run, self.over)] = run  # a run that was repeated counts once
        return [list(group.values()) for group in groups.values()]

    def has_other_best(self) -> bool:
        """Where the last weights are not the best, both are shown."""
        return any(run.best_step not in (None, run.step) for run in self.runs)

    def problems(self) -> list[str]:
        failures = [f"{run.label}: {run.problem}" for run in self.runs if run.problem]
        return failures + self.version_notes

    def _by_setting(self) -> list[list[Run]]:
        groups: dict[tuple[str, ...], list[Run]] = {}
        for run in self.readable:
            if run.status in ENDED:
                groups.setdefault(texts(run, self.apart), []).append(run)
        return list(groups.values())

    def _ranked(self) -> list[Run]:
        """Finished runs, the best first. Empty if they pursue different objectives."""
        scored = [run for run in self.finished if run.value is not None]
        if len({(run.objective, run.goal) for run in scored}) != 1:
            return []
        return sorted(scored, key=lambda run: run.value or 0, reverse=scored[0].goal == "max")

    def _mark(self) -> dict[str, list[str]]:
        marks: dict[str, list[str]] = {run.label: [] for run in self.finished}
        if len(self.finished) < 2:
            return marks
        for run in self.ranked:
            if run.value == self.ranked[0].value:
                marks[run.label].append("best")
        if timed := [run for run in self.finished if run.samples_per_second]:
            marks[max(timed, key=lambda run: run.samples_per_second or 0).label].append("fastest")
        counts = Counter(run.weights for run in self.finished if run.weights != "None")
        shared = {w: n for n, w in enumerate((w for w, count in counts.items() if count > 1), 1)}
        for run in self.finished:
            if run.weights in shared:
                marks[run.label].append(f"same weights #{shared[run.weights]}")
        return marks
