"""The `report` command, which prints tables of runs and writes report.html and report.csv."""

import argparse
from collections import Counter
from pathlib import Path

from app import terminal
from app.core.system.files import write_text
from app.errors import Refusal
from app.reports.comparison import Comparison
from app.reports.keys import check_over
from app.reports.page import page
from app.reports.runs import Run, find_runs
from app.reports.spreadsheet import spreadsheet
from app.reports.tables import jobs_table, means_table
from app.runs.halving import read_halving


def report_command(arguments: list[str]) -> None:
    """Run `python -m app report PATH...` with the given command-line arguments."""
    parser = argparse.ArgumentParser(
        prog="python -m app report",
        description="Compare runs. A sweep's folder also gets report.html and report.csv.",
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="run or sweep folder")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write one joint report here")
    parser.add_argument(
        "--over",
        action="extend",
        type=_parse_keys,
        default=[],
        metavar="KEY[,KEY]",
        help="average over these keys, such as data.fold or data.fold,seed (default: seed)",
    )
    options = parser.parse_intermixed_args(arguments)
    over = list(dict.fromkeys(options.over))

    found: dict[Path, list[Run]] = {}
    for path in options.paths:
        is_only_sweep = len(options.paths) == 1 and not (path / "portable.yaml").exists()
        found[path] = list(find_runs(path, shown_from=path if is_only_sweep else Path()))
        if not found[path]:
            problem = "holds no runs" if path.exists() else "does not exist"
            raise Refusal(f"{path} {problem}. Name a run or sweep folder, such as outputs/NAME.")
    # A run that lies beneath several of the paths counts once.
    distinct = {run.path.resolve(): run for runs in found.values() for run in runs}
    halving = read_halving(options.paths[0]) if len(found) == 1 else None
    everything = Comparison(list(distinct.values()), over, halving)
    check_over(over, everything.readable, everything.swept)
    _print_tables(everything)
    if over and all(len(group) < 2 for group in everything.groups()):
        terminal.notice(
            "nothing is averaged: no two finished jobs of the same code and data differ only in "
            f"{', '.join(over)}"
        )
    if options.out:
        _write_files(everything, options.out)
        return
    for path, runs in found.items():
        if runs[0].path != path:  # a single run's folder gets no report
            own = everything if len(found) == 1 else Comparison(runs, over, read_halving(path))
            _write_files(own, path)


def report_sweep(folder: Path) -> None:
    """Print the tables of a sweep, and write the report's files into its folder."""
    runs = list(find_runs(folder, shown_from=folder))
    comparison = Comparison(runs, halving=read_halving(folder))
    terminal.say("")
    _print_tables(comparison)
    _write_files(comparison, folder)


def _parse_keys(argument: str) -> list[str]:
    keys = [key.strip() for key in argument.split(",")]
    if not all(keys):
        raise argparse.ArgumentTypeError("name a key, or several with commas between them")
    return keys


def _print_tables(comparison: Comparison) -> None:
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


def _write_files(comparison: Comparison, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "report.csv", spreadsheet(comparison))
        write_text(folder / "report.html", page(comparison, folder.resolve().name))
    except OSError as error:
        raise Refusal(f"cannot write to {folder}: {error.strerror}. Use --out DIR.") from None
    terminal.say(f"Report: {terminal.short_path(folder.absolute() / 'report.html')}")
