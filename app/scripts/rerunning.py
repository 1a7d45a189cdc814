"""Runs some steps of a script only to examine them, for mode=verify and diff --explain."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from app.config.job import Job
from app.scripts.loop import ScriptLoop
from app.scripts.running import train_script

FILES_NOTICE = (
    "the script runs again. Its torch.save replaces no file then, but it may rewrite those that "
    "it writes in other ways"
)


def rerun_script(job: Job, open_loop: Callable[[], ScriptLoop]) -> dict[str, Any]:
    """Do as `train_script` does, without the script's output or harm to weights that it saved."""
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())), _keeping_saved_files(job.folder):
        return train_script(job, open_loop)


@contextmanager
def _keeping_saved_files(scratch: Path) -> Iterator[None]:
    """Make `torch.save` skip a path that exists outside `scratch`, such as the best model's."""
    save = torch.save

    def save_unless_it_replaces(obj: Any, f: Any, *arguments: Any, **keywords: Any) -> None:
        path = Path(f).resolve() if isinstance(f, str | os.PathLike) else None
        if not (path and path.exists() and scratch.resolve() not in path.parents):
            save(obj, f, *arguments, **keywords)

    torch.save = save_unless_it_replaces
    try:
        yield
    finally:
        torch.save = save
