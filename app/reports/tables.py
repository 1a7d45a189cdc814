"""Build the report's two tables for the terminal: one of the jobs, and one of their means."""

import statistics

from app import terminal
from app.reports.comparison import SEED, Comparison
from app.reports.keys import as_text, setting_texts
from app.reports.runs import Run

Table = tuple[list[str], list[list[str]]]  # the header and the rows


def jobs_table(comparison: Comparison) -> Table:
    shows_best = comparison.has_earlier_best()
    header = ["job", *comparison.keys, "status", "step", comparison.objective]
    if shows_best:
        header.append("best.pt")
    header += ["samples/s", "data wait", "peak memory", ""]
    rows = []
    for run in comparison.runs:
        row = [run.label, *map(as_text, comparison.values(run))]
        row += [run.status, _step_cell(run), _formatted("{:.4g}", run.value)]
        if shows_best:
            row.append(_best_cell(run))
        row += [
            "" if run.samples_per_second is None else terminal.format_speed(run.samples_per_second),
            _formatted("{:.0%}", run.data_wait_fraction),
            _formatted("{:,.0f} MB", None if run.peak_bytes is None else run.peak_bytes / 1e6),
            ", ".join(comparison.marks(run)),
        ]
        rows.append(row)
    return header, rows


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
