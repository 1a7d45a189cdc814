"""Keeps a run alive when the reader of its output is gone: Ctrl-C ends `tee`, or a login drops."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


@contextmanager
def surviving_closed_output() -> Iterator[None]:
    """Drop what is printed to a closed pipe or terminal, instead of raising an error."""
    output, errors = _SurvivingStream(sys.stdout), _SurvivingStream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            output.flush()  # otherwise Python's own flush at exit would fail
            errors.flush()


class _SurvivingStream:
    """Wraps a stream, and points it at /dev/null once its reader is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)
