"""What a person sees. Names and paths are printed as they are, never read as markup."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

# Set for a job that runs beside others. Its sweep shows what ends in "\r" as the job's live row.
IN_A_ROW = "SAMERUN_IN_A_ROW"
_MOST_FIGURES = 8


def _console() -> Console:
    # In a notebook too it prints text, where rich would draw a block for each line.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


console = _console()
_log: TextIO | None = None


def redirect(pipe: int) -> None:
    """All that this process and its children print, for good."""
    global console
    for stream in (1, 2):
        os.dup2(pipe, stream)
    sys.stdout, sys.stderr = (
        os.fdopen(stream, "w", 1, "utf-8", "backslashreplace", closefd=False) for stream in (1, 2)
    )
    console = _console()  # rich decides at its start whether it has a terminal


def copy_to(log: Path | None) -> None:
    """From now on, add all that is said to this file too."""
    global _log
    if _log:
        _log.close()
    # Kept open, so that nothing goes to another run that is later given this path.
    _log = log.open("a", encoding="utf-8", buffering=1) if log else None


def say(text: str, style: str | None = None) -> None:
    console.print(_printable(text), style=style)
    if _log:
        print(_printable(text), file=_log)


def notice(text: str) -> None:
    say(f"note: {text}", "yellow")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A line a row. rich's tables would wrap or cut the cells, and take seconds over a sweep."""
    first, *rest = _aligned([header, *rows])
    say(first, "bold")
    say("\n".join(rest))


def cropped(rows: Sequence[Sequence[str]]) -> Text:
    """For a live display, which a row that wraps would throw out of step."""
    lines = [Text(line) for line in _aligned(rows)]
    for line in lines:
        line.truncate(console.width - 1, overflow="ellipsis")
    return Text("\n").join(lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [[_printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    ]


def figures(metrics: dict[str, float]) -> str:
    """The first few of each split. A task may score hundreds of basins or classes."""
    shown = []
    for _, group in itertools.groupby(metrics, lambda name: name.partition("/")[0]):
        names = list(group)
        shown += [f"{name} {metrics[name]:.4g}" for name in names[:_MOST_FIGURES]]
        shown += [f"(and {len(names) - _MOST_FIGURES} more)"] * (len(names) > _MOST_FIGURES)
    return "  ".join(shown)


def speed(per_second: float) -> str:
    """A large model on a laptop trains on less than a sample a second."""
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def short(path: Path) -> str:
    """A path from the working directory, where it lies beneath that."""
    return os.path.relpath(path) if Path.cwd() in path.parents else str(path)


def _printable(text: str) -> str:
    """An escape sequence in a name must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
