"""The exceptions that end a job early, and the messages that the user is shown for them."""

import difflib
import errno
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

# A traceback that stays within these packages says nothing about the user's code.
_NOT_THE_USERS = {
    "app",
    "contextlib",
    "hydra",
    "importlib",
    "lightning",
    "omegaconf",
    "samerun",
    "torch",
}

_MOST_NAMES = 6

# The way out that a message names where the built-in loop cannot do something.
OWN_LOOP = "a loop of your own (docs/guide/own-loop.md)"

_UNUSABLE_PATH_ERRNOS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENAMETOOLONG,
    errno.EEXIST,
    errno.ENOTDIR,
)

# Hints for errors from torch that samerun's settings cause or fix, by a part of the error's text.
_HINTS = {
    "Expected more than 1 value per channel": (
        "Batch norm met a micro-batch of one sample. If it is an epoch's last batch, set "
        "dataloader.drop_last=true, or in your own loop the DataLoader's drop_last=True; otherwise "
        "raise dataloader.micro_batch_size, or set batch_norm=global."
    ),
    "mixed torch.Tensor and DTensor": (
        "Under FSDP a block's weights are gathered only inside its own forward(), and this code "
        "uses them outside. List only blocks that are not used in that way in "
        "strategy.blocks=[ClassName], or gather the whole model with strategy.blocks=[]."
    ),
    "setStorage: sizes": (
        "Under FSDP a block's weights are freed after any backward pass through it, including one "
        "that the task runs itself. Gather the whole model with strategy.blocks=[], or use "
        "strategy=ddp."
    ),
    "mark a variable ready only once": (
        "DDP cannot handle a backward pass within a backward pass. Checkpoint activations with "
        "use_reentrant=False, or set exact=true, which adds up the gradients without DDP."
    ),
    "fail_on_recompile_limit_hit": (
        "compile=true compiles again for each new shape, and for each new Python number that the "
        "model is given. Pad the inputs to a few lengths, and give the model any value that "
        "depends on `progress` as a tensor."
    ),
    "does not require grad and does not have a grad_fn": (
        "Validation and hooks run without gradients. If this error arose there, as from a gradient "
        "penalty, run that code only while model.training is true, or within torch.enable_grad(). "
        "Otherwise look for a .detach(), no_grad() or frozen weights."
    ),
    "torch.utils.checkpoint: ": (
        "A recomputed block must do exactly what it did in the forward pass. Switch off any cache "
        "that it fills as it runs, such as use_cache, or leave the block out of strategy.blocks."
    ),
    "view size is not compatible": (
        "With channels_last=true, .view() does not work on a convolution's output. Use .reshape()."
    ),
}


class _Reworded(Exception):
    def __str__(self) -> str:
        return _without_hydras_names(super().__str__())


class Refusal(_Reworded):
    """The input is bad. The message names the cause and the fix, and has no traceback."""


class Failure(_Reworded):
    """An error whose message is ready to print, such as a traceback from another process."""


class Interrupted(SystemExit):
    """A signal stopped the job. This is no `Exception`, so Hydra's launcher ends the sweep too."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


@contextmanager
def refusing_unwritable() -> Iterator[None]:
    """Turn an `OSError` for an unusable path into a `Refusal`, while a run's folder is opened."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNUSABLE_PATH_ERRNOS or not error.filename:
            raise
        path, is_file = str(error.filename), error.errno in (errno.EEXIST, errno.ENOTDIR)
        shown = path if len(path) < 200 else f"{path[:100]}..."
        raise Refusal(
            f"cannot write to {shown}: {'a file is in the way' if is_file else error.strerror}. "
            "Choose another name, or another place with hydra.run.dir=PATH."
        ) from None


def join_names(names: Iterable[str]) -> str:
    """Join the distinct names with commas for a message, and cut a long list short."""
    names = list(dict.fromkeys(names))
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text


def suggest(typed: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the valid name nearest to a typo, or else lists them all."""
    names = sorted(set(valid))
    if nearest := difflib.get_close_matches(typed, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."


def unmatched_pattern(key: str, pattern: str, names: Iterable[str]) -> Refusal:
    """Return the refusal of a pattern in the config key `key` that matches none of `names`."""
    top_level = [f"{name.partition('.')[0]}.*" if "." in name else name for name in names]
    return Refusal(
        f"{key}: '{pattern}' matches none of the names. {suggest(pattern, top_level[:200])}"
    )


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, then the error that led to it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def in_users_code(error: BaseException) -> bool:
    """Tell whether the error's traceback passes through the user's code."""
    return any(_is_user_frame(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def users_frames(error: BaseException) -> traceback.StackSummary:
    """Return the frames of the error's traceback that are in the user's code."""
    frames = traceback.walk_tb(error.__traceback__)
    return traceback.StackSummary.extract(pair for pair in frames if _is_user_frame(pair[0]))


def with_users_line(error: Refusal) -> Refusal:
    """Return the refusal with the line of the user's code that has led to it, if there is one."""
    if not (frames := users_frames(error)):
        return error
    return Refusal(
        f"{error}\n  {Path(frames[-1].filename).name}:{frames[-1].lineno}: {frames[-1].line}"
    )


def describe(error: BaseException) -> str:
    """Return the text to show the user for an error.

    Bad input and a full disk get one short message. Any other error gets its traceback, from the
    frame where the user's code begins, and a hint if one is known.
    """
    if isinstance(error, Failure):
        return str(error)
    if isinstance(error, Refusal):
        return f"error: {error}"
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return (
                f"error: could not write: {cause.strerror}. "
                "Free some space, and the run can continue from its last checkpoint."
            )
    start = error.__traceback__
    while start and not _is_user_frame(start.tb_frame):
        start = start.tb_next
    lines = traceback.format_exception(type(error), error, start or error.__traceback__)
    lines += [f"hint: {hint}" for symptom, hint in _HINTS.items() if symptom in str(error)]
    return _without_hydras_names("".join(lines).rstrip())


def _without_hydras_names(text: str) -> str:
    """Replace the name of the private subclass of `partial` that Hydra makes for `_partial_`.

    Python and torch put that name into their own messages too.
    """
    return re.sub(r"(hydra\.[\w.]*)?_DeferredTarget", "functools.partial", text)


def _is_user_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
