"""Train with `run` or `sweep`, and read a run with `load`. See docs/reference/python.md.

A script that keeps its own loop uses `Session` instead.

Bad input raises `Refusal`, and a run that fails raises `Failure`.

Example:
    import samerun

    try:
        run = samerun.run("train.epochs=2", "name=first")
    except samerun.Refusal as error:
        print(f"Fix the input: {error}")
    except samerun.Failure as error:
        print(f"The run failed: {error}")
"""

import runpy
from pathlib import Path

# `app` is a common name, so a module of the user's may come first on the import path.
runpy.run_path(str(Path(__file__).parents[1] / "app/config/own_package.py"))["claim_name"]()

from app.errors import Failure, Refusal  # noqa: E402
from samerun.running import run, sweep  # noqa: E402
from samerun.session import Session  # noqa: E402
from samerun.stored import Run, load  # noqa: E402

__all__ = ["Failure", "Refusal", "Run", "Session", "load", "run", "sweep"]
