"""Runs the file of the key `script` in this process, as `python FILE FLAGS` would."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from app.config.job import Job
from app.config.scripts import flags_of
from app.errors import Failure, Refusal, with_users_line
from app.runs.provenance.code_copies import Source
from app.runs.provenance.user_code import script_source

if TYPE_CHECKING:
    from app.scripts.loop import ScriptLoop

_STATUS_OF_BAD_USAGE = 2  # with which argparse and click exit

# Composes the job that a script's arguments to `Session` stand for.
ComposeJob = Callable[[], Job]
# While samerun runs a script, `Session` gets its loop from this function.
session_opener: "Callable[[ComposeJob], ScriptLoop] | None" = None


class ScriptStopped(SystemExit):
    """Ends a script whose run has been paused or interrupted, and is saved."""


def train_script(job: Job, open_loop: "Callable[[], ScriptLoop]") -> dict[str, Any]:
    """Run the job's script on this rank with the loop of `open_loop`, and return the result."""
    from app.core.seeding import seed_host

    source = required_source(str(job.config.script), job.workdir)
    loops: list[ScriptLoop] = []

    def open_once(_: ComposeJob) -> "ScriptLoop":
        if loops:
            raise Refusal(
                "the script creates a second Session, but a job is one run. Give the script a "
                "flag for what differs, and sweep over it, as in -m +args.fold=0,1,2."
            )
        loops.append(open_loop())
        return loops[0]

    seed_host(0)  # so that the code before `Session` is alike in all jobs and ranks
    try:
        run_file(source, flags_of(job.config.args), open_once)
        if not loops:
            raise no_session(source)
        return loops[0].finish()
    except Refusal as error:
        raise with_users_line(error) from None
    finally:
        for loop in loops:
            loop.close()


def required_source(script: str, workdir: Path) -> Source:
    if source := script_source(script, workdir):
        return source
    raise Refusal("this run was made in a notebook, so only that notebook can run it again.")


def no_session(source: Source) -> Refusal:
    return Refusal(
        f"{source.original.name} has ended without creating a samerun.Session. "
        "docs/guide/own-loop.md shows the lines that a script needs."
    )


def run_file(
    source: Source, flags: list[str], opener: "Callable[[ComposeJob], ScriptLoop]"
) -> None:
    """Run a script as `__main__`. An exit with a status other than 0 becomes a `Failure`."""
    global session_opener
    session_opener = opener
    try:
        with _as_main(source.original, flags) as main:
            exec(compile(source.content, str(source.read_from), "exec"), vars(main))
    except SystemExit as ending:
        if ending.code:
            how = "status " if isinstance(ending.code, int) else ""
            message = f"error: {source.original.name} exited with {how}{ending.code}"
            raise Failure(message + _hint_on_flags(ending.code, flags)) from None
    finally:
        session_opener = None


def _hint_on_flags(status: object, flags: list[str]) -> str:
    """Suggest hyphens, if argparse seems to have refused a flag with underscores."""
    names = [name for flag in flags if (name := flag.partition("=")[0]).startswith("--")]
    typed = next((name for name in names if "_" in name), None)
    if status != _STATUS_OF_BAD_USAGE or typed is None:
        return ""
    flag = typed.replace("_", "-")
    return f"\nhint: if the script's flag is {flag}, write +args.{flag[2:]} with the same hyphens."


@contextmanager
def _as_main(file: Path, flags: list[str]) -> Iterator[ModuleType]:
    """Set `__main__`, `sys.argv` and `sys.path` for a script.

    `runpy.run_path` would give stored code the `__file__` of its copy, with no data beside it.
    """
    before = sys.modules["__main__"], sys.argv, sys.path
    main = ModuleType("__main__")
    main.__file__ = str(file)
    sys.modules["__main__"], sys.argv = main, [str(file), *flags]
    sys.path = [str(file.parent), *sys.path]
    try:
        yield main
    finally:
        sys.modules["__main__"], sys.argv, sys.path = before
