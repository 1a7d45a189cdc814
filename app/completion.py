"""Answers the shell's tab completion, by Hydra's, for samerun's commands and the user's configs."""

import io
import itertools
import os
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

from app.config.command import CONFIG_DIR_FLAGS, Command
from app.hydra_main import compose_and_run
from app.runner import Runner


def is_query(words: list[str]) -> bool:
    return words[:1] == ["-sc"] and words[-1].startswith("query=")


def print_completions(words: list[str], commands: Sequence[str]) -> None:
    """Print what may follow the line in COMP_LINE. If there is nothing, the shell offers files."""
    typed = os.environ.get("COMP_LINE", "").split(" ")[1:]
    folders = []
    for flag, value in itertools.pairwise(part for word in typed for part in word.split("=", 1)):
        if flag in CONFIG_DIR_FLAGS:
            folders += [flag, value]
    # A line that is half typed may not compose, and an error would land in the middle of it.
    with redirect_stdout(io.StringIO()) as offered, suppress(Exception, SystemExit):
        compose_and_run(Runner(Command.read([*words, *folders])))
    choices = [choice for choice in offered.getvalue().split() if "=_" not in choice]
    if len(typed) == 1:
        choices += [name for name in commands if name.startswith(typed[0])]
    print(*choices, sep="\n" if words[-1] == "query=fish" else " ")
