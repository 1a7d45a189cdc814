"""Compare runs: find the keys that vary, the runs to average, and the runs that stand out."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from app.reports.keys import natural_sort_key, setting, setting_texts, swept_keys, varying_keys
from app.reports.runs import ENDED, Run
from app.reports.versions import assign_versions, stale_runs
from app.runs.halving import Halving

SEED = ("seed",)


class Comparison:
    """The facts about a set of runs that the tables, the CSV file and the page all show.

    `over` names the keys to average over. It defaults to those of the halving sweep, if there is
    one, and otherwise to the seed.
    """

    def __init__(
        self, runs: list[Run], over: Sequence[str] = (), halving: Halving | None = None
    ) -> None:
        over = over or (halving.over if halving else ()) or SEED
        self.halving = halving
        self.runs = sorted(runs, key=lambda run: natural_sort_key(run.label))
        self.readable = [run for run in self.runs if run.settings]
        self.over = tuple(over)
        self.keys = varying_keys(self.readable)
        swept = swept_keys(self.readable, self.keys, over)
        # Each combination of these keys' values gets its own mean.
        self.group_keys = [key for key in swept if key not in over]
        self.swept = self.group_keys + [key for key in over if key in swept]
        self.finished = [run for run in self.readable if run.status == "finished"]
        objectives = {run.objective for run in self.readable}
        self.objective = objectives.pop() if len(objectives) == 1 else "value"
        self.metrics = list(dict.fromkeys(name for run in self.runs for name in run.metrics))
        self.ranked = self._ranked()
        self._marks = self._find_marks()
        self.versions, self.version_notes = assign_versions(self._by_setting())
        self.stale = stale_runs(self.readable, self.versions)

    @property
    def needs_folders(self) -> bool:
        """Whether only their folders tell the runs apart. A sweep's jobs have their values."""
        settings = {setting_texts(run, self.swept) for run in self.readable}
        names = {run.settings["name"] for run in self.readable}
        return len(names) > 1 or len(settings) < len(self.readable) or not self.swept

    def values(self, run: Run) -> list[Any]:
        """Return the run's value for each key that varies, or blanks if the run is damaged."""
        return [setting(run, key) if run.settings else "" for key in self.keys]

    def version(self, run: Run) -> str:
        return f"version {self.versions[run.label]}" if run.label in self.versions else ""

    def marks(self, run: Run) -> list[str]:
        """Return the tags shown beside a run, such as "best", "version 2" or "stale"."""
        marks = [*self._marks.get(run.label, []), self.version(run)]
        if run.label in self.stale:
            marks.append("stale")
        return [mark for mark in marks if mark]

    def groups(self) -> list[list[Run]]:
        """Group the finished runs for averaging, by their setting and their code and data."""
        groups: dict[tuple[str, ...], dict[tuple[str, ...], Run]] = {}
        for run in self.finished:
            if run.value is not None:
                group = groups.setdefault(
                    (*setting_texts(run, self.group_keys), self.version(run)), {}
                )
                group[setting_texts(run, self.over)] = run  # a run that was repeated counts once
        return [list(group.values()) for group in groups.values()]

    def has_earlier_best(self) -> bool:
        """Return whether any run's best weights are not its last, so that both must be shown."""
        return any(run.best_step not in (None, run.step) for run in self.runs)

    def _by_setting(self) -> list[list[Run]]:
        """Group the finished and paused runs by their values of `group_keys`."""
        groups: dict[tuple[str, ...], list[Run]] = {}
        for run in self.readable:
            if run.status in ENDED:
                groups.setdefault(setting_texts(run, self.group_keys), []).append(run)
        return list(groups.values())

    def _ranked(self) -> list[Run]:
        """Return the finished runs, best first, or [] if their objectives or goals differ."""
        scored = [run for run in self.finished if run.value is not None]
        if len({(run.objective, run.goal) for run in scored}) != 1:
            return []
        return sorted(scored, key=lambda run: run.value or 0, reverse=scored[0].goal == "max")

    def _find_marks(self) -> dict[str, list[str]]:
        """Tag the best run, the fastest run and the runs with identical weights, by label."""
        marks: dict[str, list[str]] = {run.label: [] for run in self.finished}
        if len(self.finished) < 2:
            return marks
        for run in self.ranked:
            if run.value == self.ranked[0].value:
                marks[run.label].append("best")
        if timed := [run for run in self.finished if run.samples_per_second]:
            marks[max(timed, key=lambda run: run.samples_per_second or 0).label].append("fastest")
        counts = Counter(run.weights for run in self.finished if run.weights)
        repeated = [weights for weights, count in counts.items() if count > 1]
        for run in self.finished:
            if run.weights in repeated:
                marks[run.label].append(f"same weights #{repeated.index(run.weights) + 1}")
        return marks
