"""`python -m app` within the test's own process, for a run of one rank that no signal kills."""

import contextlib
import io
import os
import sys
from unittest import mock

from tests.warm import composing_once


def run_in_process(words, cwd, env):
    """The exit status and the output."""
    # Not at the top: the commands that compare_release forks must import the release's samerun.
    from app import terminal
    from app.cli import main

    output, status, modules = io.StringIO(), 0, set(sys.modules)
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        composing_once(words),
        mock.patch.dict(os.environ, env),
        mock.patch.object(sys, "argv", ["app", *words]),
        mock.patch.object(sys, "path", [*env["PYTHONPATH"].split(os.pathsep), *sys.path]),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
        finally:
            terminal.copy_to(None)
            _forget_the_users_modules(modules, cwd)
    return status, output.getvalue()


def _forget_the_users_modules(known, cwd):
    for name in set(sys.modules) - known:
        file = vars(sys.modules[name]).get("__file__") or ""
        if file.startswith(str(cwd)) or "/tests/lab/" in file:
            del sys.modules[name]
