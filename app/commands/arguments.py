"""Reads a command's arguments with argparse, whose errors become refusals."""

import argparse
from pathlib import Path
from typing import NoReturn

from app.errors import Refusal
from app.runs.folder import RunFolder
from app.runs.halving import read_halving
from app.runs.states import Found, find


class Parser(argparse.ArgumentParser):
    """The parser for the command of this name."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(f"python -m app {name}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}.\n{self.format_usage().strip()}")


def run_at(path: Path) -> RunFolder:
    run = RunFolder(path)
    if run.has_begun() and run.result():
        return run
    if (halving := read_halving(path)) and halving.winners_jobs:
        winner = path / halving.winners_jobs[0]
        raise Refusal(f"{path} is a sweep. Name one of its jobs. The winner is {winner}")
    if jobs := next((each.jobs for each in find(path) if each.path == path), None):
        raise Refusal(f"{path} is a sweep. Name one of its jobs, such as {jobs[0]}")
    raise Refusal(f"{path} is not a run folder. Name a folder that holds a result.json.")


def runs_and_sweeps_at(paths: list[Path]) -> list[Found]:
    """Return the runs and sweeps at or beneath these paths, each once. Each path must have one."""
    found: dict[Path, Found] = {}
    for path in paths:
        if not (own := list(find(path))):
            raise no_runs_at(path)
        found |= {each.path.resolve(): each for each in own}
    return list(found.values())


def no_runs_at(path: Path) -> Refusal:
    problem = "holds no runs" if path.exists() else "does not exist"
    return Refusal(f"{path} {problem}. Name a run or sweep folder, such as outputs/NAME.")
