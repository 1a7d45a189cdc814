"""How a job ends early, and what its user is told."""

import difflib
import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# A traceback that stays within these packages says nothing about the user's code.
_NOT_THE_USERS = {"app", "contextlib", "hydra", "importlib", "lightning", "omegaconf", "torch"}

_UNUSABLE_PATH = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENAMETOOLONG,
    errno.EEXIST,
    errno.ENOTDIR,
)

# Errors from torch whose fix is one of this program's keys.
_HINTS = {
    "Expected more than 1 value per channel": (
        "Batch norm met a micro-batch of one sample. If it is an epoch's last batch, set "
        "dataloader.drop_last=true; otherwise raise dataloader.micro_batch_size."
    ),
    "mixed torch.Tensor and DTensor": (
        "Under FSDP a block's weights are whole only inside its own forward(). Name the blocks "
        "that keep to this with strategy.blocks=[ClassName], or none with strategy.blocks=[]."
    ),
    "setStorage: sizes": (
        "Under FSDP a block's weights are freed after its backward pass, also after one inside the "
        "task. Gather the whole model with strategy.blocks=[], or use strategy=ddp."
    ),
    "mark a variable ready only once": (
        "DDP cannot follow a backward pass within a backward pass. Checkpoint activations with "
        "use_reentrant=False, or set exact=true, which adds up the gradients itself."
    ),
    "fail_on_recompile_limit_hit": (
        "compile=true compiles anew for each shape, and for each number that the model is given. "
        "Pad to a few lengths, and hand the model what follows from `progress` as a tensor."
    ),
    "does not require grad and does not have a grad_fn": (
        "Validation and hooks run without gradients. Compute a gradient penalty only while "
        "model.training is true, or within torch.enable_grad()."
    ),
    "torch.utils.checkpoint: ": (
        "A block that is computed again must do as it did the first time. Switch off what it "
        "fills as it runs, such as use_cache, or leave it out of strategy.blocks."
    ),
    "view size is not compatible": (
        "With channels_last=true a convolution's output cannot be viewed: use .reshape()."
    ),
}


class Refusal(Exception):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


class Failure(Exception):
    """An error that is already put into words, such as one from another process."""


class Interrupted(SystemExit):
    """A signal stopped the job. Not an `Exception`, so Hydra's launcher ends the sweep too."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


@contextmanager
def refusing_unwritable() -> Iterator[None]:
    """Around making or opening a run's folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNUSABLE_PATH or not error.filename:
            raise
        path, is_file = str(error.filename), error.errno in (errno.EEXIST, errno.ENOTDIR)
        shown = path if len(path) < 200 else f"{path[:100]}..."
        raise Refusal(
            f"cannot write to {shown}: {'a file is in the way' if is_file else error.strerror}. "
            "Choose another name, or another place with hydra.run.dir=PATH."
        ) from None


def suggest(typed: str, valid: Iterable[str]) -> str:
    """A sentence with the valid name nearest to a typo, or else with all of them."""
    names = sorted(set(valid))
    if nearest := difflib.get_close_matches(typed, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."


def unmatched_pattern(key: str, pattern: str, names: Iterable[str]) -> Refusal:
    tops = [f"{name.partition('.')[0]}.*" if "." in name else name for name in names]
    return Refusal(f"{key}: '{pattern}' matches none of the names. {suggest(pattern, tops[:200])}")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that led to it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def in_users_code(error: BaseException) -> bool:
    return any(_is_users(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def users_frames(error: BaseException) -> traceback.StackSummary:
    frames = traceback.walk_tb(error.__traceback__)
    return traceback.StackSummary.extract(pair for pair in frames if _is_users(pair[0]))


def describe(error: BaseException) -> str:
    """One short message for bad input; otherwise the traceback from where user code begins."""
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
    while start and not _is_users(start.tb_frame):
        start = start.tb_next
    lines = traceback.format_exception(type(error), error, start or error.__traceback__)
    lines += [f"hint: {hint}" for symptom, hint in _HINTS.items() if symptom in str(error)]
    return "".join(lines).rstrip()


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
