"""Train with `run` or `sweep`, and read a run with `load`. docs/python.md is the guide.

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

import importlib.util
from pathlib import Path

# `app` is a common name, so a module of the user's may come first on the import path.
_found = importlib.util.find_spec("app")
if _found is None or not Path(_found.origin or "").with_name("assembly.py").exists():
    raise ImportError(
        f"samerun's code is in a package called `app`, and {_found and _found.origin} hides it. "
        "Rename that module or package."
    )

from app.errors import Failure, Refusal  # noqa: E402
from samerun.running import run, sweep  # noqa: E402
from samerun.stored import Run, load  # noqa: E402

__all__ = ["Failure", "Refusal", "Run", "load", "run", "sweep"]
