"""Makes `app` mean samerun's package, even if an `app.py` of the user's is first on the path.

A process that cannot count on `import app` runs this file by its path. So it must import only the
standard library.
"""

import importlib.util
import operator
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

_OWN_FILE = Path(__file__).parents[1] / "__init__.py"


def claim_name() -> None:
    """Import samerun's package as `app`, or raise an `ImportError` that names the clash.

    The user's `app` cannot be imported after that. For a module, the error comes when something is
    imported from it. For a package it comes at once, since its modules may have the names of ours.
    """
    if "app" in sys.modules:
        theirs = getattr(sys.modules["app"], "__file__", None)
        if not (theirs and Path(theirs).resolve() == _OWN_FILE.resolve()):
            raise ImportError(describe_clash(theirs or "app"))
        return
    found = PathFinder.find_spec("app")
    file = Path(found.origin) if found and found.origin else _OWN_FILE
    if file.name == "__init__.py" and file.resolve() != _OWN_FILE.resolve():
        raise ImportError(describe_clash(file.parent))
    _import_own()
    if file.name == "app.py":
        vars(sys.modules["app"])["__getattr__"] = partial(_missing_attribute, file)


def users_app_in(folder: Path) -> Path | None:
    """Return the module or the package called `app` in this folder, unless it is samerun's own."""
    found = [path for path in (folder / "app.py", folder / "app") if path.exists()]
    return next((path for path in found if path.resolve() != _OWN_FILE.parent.resolve()), None)


def describe_clash(theirs: Path | str) -> str:
    return (
        f"{theirs} cannot be imported together with samerun, whose own code is in a package "
        "called `app`. Give yours another name."
    )


def _missing_attribute(theirs: Path, name: str) -> Any:
    """Name the clash if the user's module has this name, as in `from app import Net`."""
    is_ours = name.startswith("__") or PathFinder.find_spec(name, [str(_OWN_FILE.parent)])
    if not is_ours and name in _names_in(theirs):
        raise ImportError(describe_clash(theirs))
    raise AttributeError(f"module 'app' has no attribute '{name}'")


def _names_in(file: Path) -> tuple[str, ...]:
    try:
        return compile(file.read_bytes(), file, "exec").co_names
    except (OSError, SyntaxError, ValueError):
        return ()


def _import_own() -> None:
    spec = importlib.util.spec_from_file_location("app", _OWN_FILE)
    assert spec and spec.loader
    sys.modules["app"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["app"])


class _RunsThisFile:
    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (__file__, None, "__main__")


class ForNewProcess:
    """Wraps a function to be pickled for a new process, which then finds samerun's `app`.

    It is unpickled as the function itself.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tuple is unpickled in order, so this file runs before the function is looked up.
        return operator.getitem, ((_RunsThisFile(), self._function), 1)


if __name__ == "__main__" and "app" not in sys.modules:
    _import_own()
