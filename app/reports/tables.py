"""Build the report's two tables for the terminal: one of the jobs, and one of their means."""

import statistics
from typing import Any

from app import terminal
from app.reports.comparison import SEED, Comparison
from app.reports.keys import as_text, setting, setting_texts
from app.reports.labels import short_keys, short_values
from app.reports.runs import Run

Table = tuple[list[str], list[list[str]]]  # the header and the rows
_WIDTH = 120  # of a terminal
# A table that is too wide loses these columns, in this order. report.csv has them all.
_LEAST_NEEDED = ["peak memory", "data wait", "samples/s", "best.pt"]


def jobs_table(comparison: Comparison) -> Table:
    """Tabulate the runs, in a form that fits a terminal if at all possible."""
    runs = comparison.runs
    # A sweep's folders are named after the swept values, so one of the two is enough.
    by_values = not comparison.needs_folders and len(comparison.readable) == len(runs)
    keys = comparison.swept if by_values else comparison.keys
    of_keys = {key: [setting(run, key) if run.settings else "" for run in runs] for key in keys}
    results = {
        "status": [run.status for run in runs],
        "step": [_step_cell(run) for run in runs],
        comparison.objective: [_formatted("{:.4g}", run.value) for run in runs],
        "best.pt": [_best_cell(run) for run in runs],
        "samples/s": [_speed_cell(run) for run in runs],
        "data wait": [_formatted("{:.0%}", run.data_wait_fraction) for run in runs],
        "peak memory": [_formatted("{:,.0f} MB", _megabytes(run)) for run in runs],
        "": [", ".join(comparison.marks(run)) for run in runs],
    }
    if not comparison.has_earlier_best():
        del results["best.pt"]
    folders = [] if by_values else [["job", *(run.label for run in runs)]]
    settings = [[key, *map(as_text, values)] for key, values in of_keys.items()]

    def columns() -> list[list[str]]:
        return [*folders, *settings, *([name, *cells] for name, cells in results.items())]

    def is_too_wide() -> bool:
        return sum(max(map(len, column)) + 2 for column in columns()) - 2 > _WIDTH

    if is_too_wide():
        pairs = zip(short_keys(keys), of_keys.values(), strict=True)
        settings = [[key, *_short_cells(values)] for key, values in pairs]
    for name in _LEAST_NEEDED:
        if is_too_wide():
            results.pop(name, None)
    header, *rows = map(list, zip(*columns(), strict=True))
    return header, rows


def _short_cells(values: list[Any]) -> list[str]:
    distinct = {as_text(value): value for value in values}
    labels = dict(zip(distinct, short_values(list(distinct.values())), strict=True))
    return [labels[as_text(value)] for value in values]


def _speed_cell(run: Run) -> str:
    return "" if run.samples_per_second is None else terminal.format_speed(run.samples_per_second)


def _megabytes(run: Run) -> float | None:
    return None if run.peak_bytes is None else run.peak_bytes / 1e6


def means_table(comparison: Comparison) -> Table:
    """Tabulate the mean and sample standard deviation of each group of two or more jobs.

    The jobs of a group differ only in the keys that are averaged over.
    """
    shows_best, has_versions = comparison.has_earlier_best(), bool(comparison.versions)
    count = "seeds" if comparison.over == SEED else f"over {', '.join(comparison.over)}"
    header = list(comparison.group_keys)
    if has_versions:
        header.append("made with")
    header += [count, f"{comparison.objective}, mean ± std"]
    if shows_best:
        header.append("of best.pt")
    rows = []
    for group in comparison.groups():
        if len(group) < 2:
            continue
        row = list(setting_texts(group[0], comparison.group_keys))
        if has_versions:
            row.append(comparison.version(group[0]))
        row += [str(len(group)), _mean_and_std([run.value for run in group])]
        if shows_best:
            row.append(_mean_and_std([run.best_value for run in group]))
        rows.append(row)
    return header, rows


def _step_cell(run: Run) -> str:
    if run.step is None:
        return ""
    return str(run.step) if run.total_steps in (None, run.step) else f"{run.step}/{run.total_steps}"


def _mean_and_std(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return ""
    return f"{statistics.mean(known):.4g} ± {statistics.stdev(known):.2g}"


def _best_cell(run: Run) -> str:
    """Format the run's best objective and its step, with the test score there if it has one."""
    if run.best_value is None:
        return ""
    tested = run.best_metrics.get(run.objective.replace("val/", "test/", 1))
    has_test = tested is not None and run.objective.startswith("val/")
    return f"{run.best_value:.4g} at {run.best_step}" + (f", test {tested:.4g}" if has_test else "")


def _formatted(form: str, value: float | None) -> str:
    return "" if value is None else form.format(value)
