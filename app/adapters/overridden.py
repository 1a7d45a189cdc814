"""Find which of Lightning's hooks a user has overridden, and which arguments those read."""

import dis
import functools
import importlib
import inspect
from types import CodeType
from typing import Any

# The modules of Lightning's base classes, whose hooks do nothing or what samerun does itself.
_BASE_MODULES = tuple(
    f"{package}.{module}"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for module in ("core.", "callbacks.callback")
)
_NO_OP_OPCODES = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE", "BUILD_MAP"}


def is_redefined(owner: object, name: str) -> bool:
    """Tell whether `owner` has a method of this name that is not that of Lightning's base class."""
    method = getattr(owner, name, None)
    return callable(method) and not str(getattr(method, "__module__", "")).startswith(_BASE_MODULES)


def is_overridden(owner: object, name: str) -> bool:
    """Tell whether the method is redefined, and does something.

    Project templates leave hooks whose body is only `pass` or `return {}`. Those do not count.
    """
    if not is_redefined(owner, name):
        return False
    function = _function_of(getattr(owner, name))
    return not inspect.isfunction(function) or _does_something(function.__code__)


def reads_argument(method: Any, position: int) -> bool:
    """Tell whether a method may use the positional argument of this index."""
    function = _function_of(method)
    if not inspect.isfunction(function):
        return True
    code, position = function.__code__, position + inspect.ismethod(method)
    if position < code.co_argcount:
        name = code.co_varnames[position]
    elif code.co_flags & inspect.CO_VARARGS:
        name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
    else:
        return False
    loads = [each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname]
    # Since Python 3.13, one instruction may load two variables.
    loaded = {each for load in loads for each in (load if isinstance(load, tuple) else [load])}
    return name in loaded or name in code.co_cellvars


def package_of(owner: object) -> Any:
    """Return `lightning.pytorch` or `pytorch_lightning`, whichever the object's class is from."""
    is_old = any(each.__module__.startswith("pytorch_lightning.") for each in type(owner).__mro__)
    return importlib.import_module("pytorch_lightning" if is_old else "lightning.pytorch")


def _function_of(method: Any) -> Any:
    return inspect.unwrap(getattr(method, "__func__", method))


@functools.cache
def _does_something(code: CodeType) -> bool:
    return any(each.opname not in _NO_OP_OPCODES for each in dis.get_instructions(code))
