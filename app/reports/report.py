"""Prints the tables of a set of runs, and writes report.html and report.csv."""

from collections import Counter
from pathlib import Path

from app import terminal
from app.core.system.files import write_text
from app.errors import Refusal
from app.reports.comparison import Comparison
from app.reports.page import page
from app.reports.runs import find_runs
from app.reports.spreadsheet import spreadsheet
from app.reports.tables import jobs_table, means_table
from app.runs.halving import read_halving


def report_sweep(folder: Path) -> None:
    """Print the tables of a sweep, and write the report's files into its folder."""
    runs = find_runs(folder, shown_from=folder)
    comparison = Comparison(runs, halving=read_halving(folder))
    terminal.say("")
    print_tables(comparison)
    write_files(comparison, folder)


def print_tables(comparison: Comparison) -> None:
    terminal.table(*jobs_table(comparison))
    header, means = means_table(comparison)
    if means:
        terminal.say("")
        terminal.table(header, means)
    failures = [f"{run.label}: {run.problem}" for run in comparison.runs if run.problem]
    for problem in failures + comparison.version_notes:
        terminal.say(problem, "red")
    for reason, count in Counter(comparison.stale.values()).items():
        terminal.say(f"{count} stale: {reason}", "yellow")


def write_files(comparison: Comparison, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "report.csv", spreadsheet(comparison))
        write_text(folder / "report.html", page(comparison, folder.resolve().name))
    except OSError as error:
        raise Refusal(f"cannot write to {folder}: {error.strerror}. Use --out DIR.") from None
    terminal.say(f"Report: {terminal.short_path(folder.absolute() / 'report.html')}")
