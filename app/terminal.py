"""Prints to the terminal. Names and paths are printed as they are, never read as rich's markup."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

# This environment variable is set for a job that runs in parallel with others. The sweep shows
# each line of the job's output that ends in "\r" as that job's row in a live display.
TABLE_ROW_VARIABLE = "SAMERUN_IN_A_ROW"
_MAX_METRICS_SHOWN = 8


def _console() -> Console:
    # Print plain text in a notebook too, where rich would draw a separate block for each line.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


console = _console()
_log: TextIO | None = None


def redirect(pipe: int) -> None:
    """Send all that this process and its children print to the file descriptor `pipe`, for good."""
    global console
    for stream in (1, 2):
        os.dup2(pipe, stream)
    sys.stdout, sys.stderr = (
        os.fdopen(stream, "w", 1, "utf-8", "backslashreplace", closefd=False) for stream in (1, 2)
    )
    console = _console()  # a console checks only once whether it writes to a terminal


def copy_to(log: Path | None) -> None:
    """From now on, also append what `say` prints to the file `log`. None stops the copying."""
    global _log
    if _log:
        _log.close()
    # The file stays open, so that nothing goes to another run that is later given this path.
    _log = log.open("a", encoding="utf-8", buffering=1) if log else None


def say(text: str, style: str | None = None) -> None:
    """Print `text` in a rich `style`, and append it to the log file if there is one."""
    console.print(_printable(text), style=style)
    if _log:
        print(_printable(text), file=_log)


def notice(text: str) -> None:
    say(f"note: {text}", "yellow")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table with one line for each row.

    rich's own tables would wrap or cut the cells, and take seconds over a sweep.
    """
    first, *rest = _aligned([header, *rows])
    say(first, "bold")
    say("\n".join(rest))


def cropped(rows: Sequence[Sequence[str]]) -> Text:
    """Return the rows aligned and cut to the terminal's width, for a live display.

    A row that wraps would make the display redraw the wrong lines.
    """
    lines = [Text(line) for line in _aligned(rows)]
    for line in lines:
        line.truncate(console.width - 1, overflow="ellipsis")
    return Text("\n").join(lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with the cells padded so that the columns line up."""
    lines = [[_printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines]


def format_metrics(metrics: dict[str, float]) -> str:
    """Format the first few metrics of each split as one line.

    A task may have hundreds of metrics, such as one for each class.
    """
    shown = []
    for _, group in itertools.groupby(metrics, lambda name: name.partition("/")[0]):
        names = list(group)
        shown += [f"{name} {metrics[name]:.4g}" for name in names[:_MAX_METRICS_SHOWN]]
        if len(names) > _MAX_METRICS_SHOWN:
            shown.append(f"(and {len(names) - _MAX_METRICS_SHOWN} more)")
    return "  ".join(shown)


def format_speed(per_second: float) -> str:
    """Format a rate, with decimals if it is low: a large model may do under a sample a second."""
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 node" or "2 nodes"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def short_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is beneath it, or else unchanged."""
    return os.path.relpath(path) if Path.cwd() in path.parents else str(path)


def _printable(text: str) -> str:
    """Escape unprintable characters, so that a name cannot send control codes to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
