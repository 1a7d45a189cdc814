"""A sample that cannot be read, in words that say which one."""

import traceback

from app.errors import Failure, Refusal, users_frames

_MOST_FRAMES = 3


class BadSample(Exception):
    """It travels from a worker as a value, and is raised when its micro-batch is due."""


class _Unreadable(BadSample, Failure):
    pass


class _Refused(BadSample, Refusal):
    pass


def bad_sample(error: Exception, split: str, indices: list[int], what: str = "read") -> BadSample:
    listed = ", ".join(map(str, indices[:8])) + ", ..." * (len(indices) > 8)
    which = f"sample{'s' * (len(indices) > 1)} {listed} of data.{split} cannot be {what}"
    if isinstance(error, Refusal):
        return _Refused(f"{which}: {error}")
    lines = traceback.format_list(users_frames(error)[-_MOST_FRAMES:])
    lines += traceback.format_exception_only(error)
    return _Unreadable(f"error: {which}:\n{''.join(lines).rstrip()}")
