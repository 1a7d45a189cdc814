"""The files that a run's data reads, so that a change can be seen without building it again."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from app.runtime.stored_code import is_of_a_library

_MOST_FILES = 50
_NOT_DATA = (".py", ".pyc", ".lock")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")

_listeners: list[dict[str, bool]] = []


@contextmanager
def noting_opened_files() -> Iterator[dict[str, bool]]:
    """The first files that Python opens within, each with whether it was only read."""
    _listen()
    _listeners.append({})
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@functools.cache  # since a hook cannot be removed
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not (_listeners and event == "open") or isinstance(arguments[0], int):
        return
    opened = _listeners[-1]
    only_reads = arguments[2] & os.O_ACCMODE == os.O_RDONLY
    if only_reads and len(opened) >= _MOST_FILES:
        return
    path = str(Path(os.fsdecode(arguments[0])).absolute())
    is_data = not (path.endswith(_NOT_DATA) or path.startswith(_OF_THE_SYSTEM))
    if path in opened or (is_data and len(opened) < _MOST_FILES and not is_of_a_library(path)):
        opened[path] = opened.get(path, True) and only_reads
