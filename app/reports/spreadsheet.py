"""Build report.csv, which has a row of unrounded values for each job."""

import csv
import io
from typing import Any

from app.reports.comparison import Comparison
from app.reports.keys import as_text

_FIGURES = ["status", "step", "objective", "value", "samples_per_second", "data_wait_fraction"]


def spreadsheet(comparison: Comparison) -> str:
    # `objective` is also a config key, which may have a column of its own.
    names = ["metric" if name == "objective" else name for name in _FIGURES]
    best_metrics = list(dict.fromkeys(name for run in comparison.runs for name in run.best_metrics))
    header = ["job", *comparison.keys, *names, "peak_bytes", "weights_sha256", "marks", "problem"]
    header += ["best_step", "best_value", *(f"best/{name}" for name in best_metrics), "stale"]
    header += [f"last/{name}" if name in header else name for name in comparison.metrics]
    rows: list[list[Any]] = [header]
    for run in comparison.runs:
        settings = [v if type(v) in (int, float) else as_text(v) for v in comparison.values(run)]
        rest = [run.peak_bytes, run.weights, ", ".join(comparison.marks(run)), run.problem]
        rest += [run.best_step, run.best_value, *map(run.best_metrics.get, best_metrics)]
        rest += [comparison.stale.get(run.label), *map(run.metrics.get, comparison.metrics)]
        rows.append([run.label, *settings, *(getattr(run, name) for name in _FIGURES), *rest])
    out = io.StringIO()
    csv.writer(out).writerows([_escape_formula(cell) for cell in row] for row in rows)
    return out.getvalue()


def _escape_formula(cell: Any) -> Any:
    """Put a quote before text that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
