"""The terminal's tables: one of the jobs, and one of their means."""

import statistics
from dataclasses import dataclass

from app import terminal
from app.reports.comparison import SEED, Comparison
from app.reports.keys import text, texts
from app.reports.runs import Run


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]


def jobs_table(comparison: Comparison) -> Table:
    has_both = comparison.has_other_best()
    figures = ["status", "step", comparison.objective, *["best.pt"] * has_both]
    figures += ["samples/s", "data wait", "peak memory", ""]
    rows = [
        [
            run.label,
            *map(text, comparison.values(run)),
            run.status,
            _progress(run),
            _shown("{:.4g}", run.value),
            *[_best(run)] * has_both,
            "" if run.samples_per_second is None else terminal.speed(run.samples_per_second),
            _shown("{:.0%}", run.data_wait_fraction),
            _shown("{:,.0f} MB", run.peak_bytes and run.peak_bytes / 1e6),
            ", ".join(comparison.marks(run)),
        ]
        for run in comparison.runs
    ]
    return Table(["job", *comparison.keys, *figures], rows)


def means_table(comparison: Comparison) -> Table:
    """Mean and sample standard deviation of the jobs that differ only in what is averaged over."""
    has_both, has_versions = comparison.has_other_best(), bool(comparison.versions)
    rows = [
        [
            *texts(group[0], comparison.apart),
            *[comparison.version(group[0])] * has_versions,
            str(len(group)),
            _spread([run.value for run in group]),
            *[_spread([run.best_value for run in group])] * has_both,
        ]
        for group in comparison.groups()
        if len(group) > 1
    ]
    count = "seeds" if comparison.over == SEED else f"over {', '.join(comparison.over)}"
    header = [*comparison.apart, *["made with"] * has_versions, count]
    header += [f"{comparison.objective}, mean ± std", *["of best.pt"] * has_both]
    return Table(header, rows)


def _progress(run: Run) -> str:
    if run.step is None:
        return ""
    return str(run.step) if run.total_steps in (None, run.step) else f"{run.step}/{run.total_steps}"


def _spread(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{statistics.mean(known):.4g} ± {statistics.stdev(known):.2g}" if known[1:] else ""


def _best(run: Run) -> str:
    if run.best_value is None:
        return ""
    tested = run.best_metrics.get(run.objective.replace("val/", "test/", 1))
    has_test = tested is not None and run.objective.startswith("val/")
    return f"{run.best_value:.4g} at {run.best_step}" + (f", test {tested:.4g}" if has_test else "")


def _shown(form: str, value: float | None) -> str:
    return "" if value is None else form.format(value)
