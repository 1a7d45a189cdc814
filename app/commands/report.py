"""The `report` command, which compares runs in tables, a page and a CSV file."""

import argparse
from pathlib import Path

from app import terminal
from app.commands.arguments import Parser, no_runs_at
from app.reports.comparison import Comparison
from app.reports.keys import check_over
from app.reports.report import print_tables, write_files
from app.reports.runs import Run, find_runs
from app.runs.halving import read_halving


def main(arguments: list[str]) -> int:
    parser = Parser(
        "report", "Compare runs. A sweep's folder also gets report.html and report.csv."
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
        found[path] = find_runs(path, shown_from=path if is_only_sweep else Path(), may_fork=True)
        if not found[path]:
            raise no_runs_at(path)
    # A run that lies beneath several of the paths counts once.
    distinct = {run.path.resolve(): run for runs in found.values() for run in runs}
    halving = read_halving(options.paths[0]) if len(found) == 1 else None
    everything = Comparison(list(distinct.values()), over, halving)
    check_over(over, everything.readable, everything.swept)
    print_tables(everything)
    if over and all(len(group) < 2 for group in everything.groups()):
        terminal.notice(
            "nothing is averaged: no two finished jobs of the same code and data differ only in "
            f"{', '.join(over)}"
        )
    if options.out:
        write_files(everything, options.out)
        return 0
    for path, runs in found.items():
        if runs[0].path != path:  # a single run's folder gets no report
            own = everything if len(found) == 1 else Comparison(runs, over, read_halving(path))
            write_files(own, path)
    return 0


def _parse_keys(argument: str) -> list[str]:
    keys = [key.strip() for key in argument.split(",")]
    if not all(keys):
        raise argparse.ArgumentTypeError("name a key, or several with commas between them")
    return keys
