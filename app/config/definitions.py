"""Reads the source of the classes and functions that a config names in `__main__`.

They are defined in the script or notebook that called samerun, and so have no module of their own.
"""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from app.config.schema import leaves

_MAIN = "__main__."


@dataclass(frozen=True)
class Definitions:
    """The code of the classes and functions that a config names in `__main__`."""

    source: str = ""  # includes what they use in the script, but not the rest of the script
    modules: tuple[str, ...] = ()  # the names of the imported modules that they use
    script: Path | None = None  # the file that defines them; a notebook has none


def names_in_main(tree: dict[str, Any]) -> list[str]:
    """Return each `name` that the config refers to as `__main__.name`, in sorted order."""
    targets = [leaf for leaf in leaves(tree) if isinstance(leaf, str) and leaf.startswith(_MAIN)]
    return sorted({target.split(".")[1] for target in targets})


def read_definitions(tree: dict[str, Any]) -> Definitions:
    """Collect the source of what the config names in `__main__`, and of the globals it uses."""
    main = vars(sys.modules["__main__"])
    waiting, texts, modules = names_in_main(tree), {}, set()
    while waiting:
        name = waiting.pop()
        if name in texts or name not in main:
            continue
        value = main[name]
        if inspect.ismodule(value):
            modules.add(value.__name__)
        elif inspect.isclass(value) or inspect.isfunction(value):
            if value.__module__ != "__main__" and name not in names_in_main(tree):
                modules.add(value.__module__)
                continue
            functions = list(_functions_of(value))
            texts[name] = _class_header(value) + "".join(map(_source_of, functions))
            waiting += [used for each in functions for used in _names_used(each.__code__)]
            waiting += [base.__name__ for base in getattr(value, "__bases__", ())]
        elif _is_plain_data(value):
            texts[name] = f"{name} = {value!r}\n"
        elif name in names_in_main(tree):  # an object that is built already, such as a sampler
            waiting.append(type(value).__name__)
            modules.add(type(value).__module__)
    source = "\n".join(texts[name] for name in sorted(texts))
    script = Path(main["__file__"]) if source and main.get("__file__") else None
    return Definitions(source, tuple(sorted(modules)), script)


def _is_plain_data(value: Any) -> bool:
    """Tell whether `value` is a number, a string or None, or a list, tuple or dict of those."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain_data, value.items() if isinstance(value, dict) else value))
    return type(value) in (bool, int, float, str, type(None))


def _class_header(value: Any) -> str:
    """Return a class's `class` line and its plain-data attributes, or "" for a function."""
    if not inspect.isclass(value):
        return ""
    settings = [
        f"    {name} = {member!r}\n"
        for name, member in vars(value).items()
        if _is_plain_data(member) and not name.startswith("__")
    ]
    bases = ", ".join(base.__name__ for base in value.__bases__)
    return f"class {value.__name__}({bases}):\n" + "".join(settings)


def _functions_of(value: Any) -> Iterator[Any]:
    """Yield the methods of a class, or the function itself if `value` is a function.

    A class is read method by method, because a notebook keeps the source of its functions but not
    that of its classes.
    """
    members = vars(value).values() if inspect.isclass(value) else [value]
    for member in members:
        # A property keeps its function in `fget`, and a static or class method in `__func__`.
        function = inspect.unwrap(getattr(member, "fget", getattr(member, "__func__", member)))
        if inspect.isfunction(function):
            yield function


def _source_of(function: Any) -> str:
    """Return the function's source or, if there is none, a comment that holds its bytecode."""
    try:
        return inspect.getsource(function)
    except OSError:  # the function was typed at a prompt, or made by a decorator
        code = function.__code__
        constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
        return f"# {function.__name__}: {code.co_code.hex()} {code.co_names} {constants}\n"


def _names_used(code: CodeType) -> Iterator[str]:
    """Yield the global names that `code` reads, including those in its nested functions."""
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        # A global list that the code appends to holds results, not settings, so it is skipped.
        if instruction.opname == "LOAD_GLOBAL" and following.argval not in ("append", "extend"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)
