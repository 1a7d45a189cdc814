"""The `diff` command, which says whether two runs have the same weights and, if not, why."""

from pathlib import Path

from app.commands.arguments import Parser, run_at
from app.core.checkpoint.integrity import refuse_if_damaged
from app.errors import Refusal
from app.reports.diff import compare


def main(arguments: list[str]) -> int:
    parser = Parser("diff", "Compare two runs. The exit status is 0 for the same weights, else 1.")
    parser.add_argument("runs", nargs=2, type=Path, metavar="RUN", help="two run folders")
    parser.add_argument(
        "--explain",
        nargs="*",
        metavar="KEY=VALUE",
        help="run both again, with their stored code, to name the first thing that differs; any "
        "settings apply to both, as in --explain paths.data=/data",
    )
    options = parser.parse_args(arguments)
    a, b = map(run_at, options.runs)
    for run in (a, b):
        for file in filter(Path.exists, (run.weights, run.best)):
            refuse_if_damaged(file)
            run.check_weights(file)
    if any("=" not in word for word in options.explain or []):
        raise Refusal("--explain takes only settings, as in paths.data=/data. Name the runs first.")
    are_same = compare(a, b)
    if options.explain is not None and not are_same:
        from app.commands.explain import explain_difference  # which imports torch

        explain_difference(a, b, options.explain)
    return 0 if are_same else 1
