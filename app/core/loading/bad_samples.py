"""The error for a sample that cannot be read, with a message that says which sample it is."""

import traceback

from app.errors import Failure, Refusal, users_frames

_MOST_FRAMES = 3


class BadSample(Exception):
    """A sample could not be read or collated.

    A worker returns this error instead of raising it. It is raised when its micro-batch is due.
    """


class _Unreadable(BadSample, Failure):
    pass


class RefusedSamples(BadSample, Refusal):
    """A `BadSample` that is due to bad input, and so is shown without a traceback."""


def bad_sample(error: Exception, split: str, indices: list[int], what: str = "read") -> BadSample:
    """Wrap `error` in a `BadSample` that names the samples and shows the user's last frames.

    `what` is the action that failed: "read" or "collated".
    """
    listed = ", ".join(map(str, indices[:8]))
    if len(indices) > 8:
        listed += ", ..."
    noun = "samples" if len(indices) > 1 else "sample"
    problem = f"{noun} {listed} of data.{split} cannot be {what}"
    if isinstance(error, Refusal):
        return RefusedSamples(f"{problem}: {error}")
    lines = traceback.format_list(users_frames(error)[-_MOST_FRAMES:])
    lines += traceback.format_exception_only(error)
    return _Unreadable(f"error: {problem}:\n{''.join(lines).rstrip()}")
