"""What happens when a piece of the user's state changes. docs/safeguards.md gives the reasons."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from torch import nn

from app.core.fingerprints import changed
from app.core.notices import Notices
from app.errors import Refusal
from app.safeguards.inventory import Entry, Inventory, Kind

_CHEAP_TO_COPY_BYTES = 2**28


class Change(Enum):
    """When a piece of state has changed its value, or in what other way it has changed."""

    IN_LATER_PASS = auto()  # in a step's micro-batches after the first, or in an evaluation pass
    IN_TRAINING = auto()  # at any time between two audits
    BETWEEN_RANKS = auto()  # it differs from rank 0's
    IN_EVALUATION = auto()  # during an evaluation, which includes the task's hooks around it
    AFTER_EVALUATION = auto()  # it still differs after the evaluation's writes were undone
    RESHAPED = auto()  # it has appeared, gone or taken another shape
    REPLACED = auto()  # it has been replaced by another object
    UNFROZEN = auto()  # it was built frozen, and has become trainable
    GOT_GRADIENT = auto()  # a backward pass has given it a gradient


class Action(Enum):
    """What a run can do about a change of state."""

    KEEP = auto()
    ROLL_BACK = auto()  # with a notice, if the rule has a message
    WARN = auto()
    STOP = auto()


class Rule(NamedTuple):
    """One cell of the policy table."""

    action: Action
    message: str = ""  # a format string, which is given the entry's `path`


_RANKS_DIFFER = Rule(
    Action.STOP,
    "{path} differs between rank 0 and rank {rank} after step {step}: the task or the optimizer "
    "changes it using each rank's own data. Change it in the same way on all ranks, write to a "
    "buffer in the forward pass or in batch_loss, or use strategy=none.",
)
_UNDONE_AFTER_EVALUATION = Rule(
    Action.ROLL_BACK,
    "what scoring `{split}` writes to {path} is undone afterwards, so that the weights do not "
    "depend on how often the run validates",
)
_RESHAPED = Rule(
    Action.STOP,
    "{path} has appeared, gone or changed its shape since the model was built, so it cannot be "
    "kept equal on all ranks, or resumed. Create it with its final shape in __init__ or, if it is "
    "a cache, make it a buffer with persistent=False.",
)

# Any change that is not listed is kept, and nothing is said.
POLICY = {
    (Change.IN_LATER_PASS, Kind.PARAMETER): Rule(
        Action.STOP,
        "the forward pass changes the parameter {path}, and would do so {passes} times a step, "
        "once for each micro-batch. Change it in the task's after_step(model, progress), or keep "
        "it in a buffer.",
    ),
    # `BufferSync` rolls these two kinds back in every step. Otherwise the result would depend on
    # which rank runs which micro-batch.
    (Change.IN_LATER_PASS, Kind.NORM_STATISTIC): Rule(Action.ROLL_BACK),
    (Change.IN_LATER_PASS, Kind.BUFFER): Rule(
        Action.ROLL_BACK,
        "{path} keeps only what the first micro-batch of each step writes to it; what later "
        "micro-batches, other ranks and validation write is dropped",
    ),
    (Change.IN_TRAINING, Kind.UNSAVED_PARAMETER): Rule(
        Action.STOP,
        "{path} changes during training, and no checkpoint would hold it. Make the task an "
        "nn.Module, and create that part in its __init__.",
    ),
    (Change.IN_TRAINING, Kind.UNSAVED_BUFFER): Rule(
        Action.WARN,
        "{path} changes during training, but has persistent=False: it is not saved, and each rank "
        "has its own",
    ),
    (Change.IN_TRAINING, Kind.UNSAVED_ATTRIBUTE): Rule(
        Action.WARN,
        "{path} changes during training, and no checkpoint holds it; for a resume to repeat this "
        "run, make it a tensor, a number or a list of them",
    ),
    (Change.IN_TRAINING, Kind.UNSAVED_OPTIMIZER): Rule(
        Action.STOP,
        "{path} is an optimizer{for_parameter}, whose state no checkpoint would hold. Make it an "
        "entry of the run's `optimizers`, or save that state with an nn.Module's get_extra_state.",
    ),
    (Change.BETWEEN_RANKS, Kind.PARAMETER): _RANKS_DIFFER,
    (Change.BETWEEN_RANKS, Kind.BUFFER): _RANKS_DIFFER,
    (Change.BETWEEN_RANKS, Kind.TASK_ATTRIBUTE): Rule(
        Action.WARN,
        "{path} differs between the ranks, so a hook that uses it would depend on the number of "
        "ranks; set it in batch_loss, which sees the whole batch on every rank",
    ),
    (Change.IN_EVALUATION, Kind.PARAMETER): _UNDONE_AFTER_EVALUATION,
    (Change.IN_EVALUATION, Kind.BUFFER): _UNDONE_AFTER_EVALUATION,
    (Change.IN_EVALUATION, Kind.NORM_STATISTIC): Rule(Action.ROLL_BACK),
    # Validation must not move a queue that `batch_loss` keeps.
    (Change.IN_EVALUATION, Kind.TASK_ATTRIBUTE): Rule(Action.ROLL_BACK),
    (Change.AFTER_EVALUATION, Kind.PARAMETER): Rule(
        Action.STOP,
        "the parameter {path} changes in eval mode, so the result would depend on how often the "
        "run validates. Change it in the task's after_step(model, progress).",
    ),
    (Change.RESHAPED, Kind.PARAMETER): _RESHAPED,
    (Change.RESHAPED, Kind.BUFFER): _RESHAPED,
    (Change.REPLACED, Kind.PARAMETER): Rule(
        Action.STOP,
        "{path} has been replaced by a new parameter, which the optimizer does not have. Change "
        "its values in place instead.",
    ),
    (Change.UNFROZEN, Kind.PARAMETER): Rule(
        Action.STOP,
        "{path} was built frozen and has become trainable in step {step}, but only what is built "
        "trainable is trained. Build it trainable, and freeze it in the task's "
        "before_step(model, progress) until it is needed.",
    ),
    (Change.GOT_GRADIENT, Kind.UNSAVED_PARAMETER): Rule(
        Action.WARN,
        "{path} gets a gradient, but is not trained, since no nn.Module of the run has it; make "
        "the task an nn.Module that holds it, or freeze it",
    ),
}


def enforce(change: Change, entries: Iterable[Entry], notices: Notices, **details: object) -> None:
    """Stop the run or add a notice for each entry that has changed, as its rule says."""
    for entry in entries:
        rule = POLICY.get((change, entry.kind), Rule(Action.KEEP))
        message = rule.message.format(path=entry.path, **details)
        if rule.action is Action.STOP:
            raise Refusal(message)
        if message:
            notices.add(message)


@contextmanager
def undoing_evaluation(inventory: Inventory) -> Iterator[None]:
    """After the block, restore all state that the policy does not let an evaluation change.

    Of a large model, only the parameters that are likely to change are copied. If another one does
    change, a run that trains is stopped.
    """
    runtime, parameters = inventory.runtime, inventory.parameters
    is_small = sum(runtime.to_local(p).nbytes for p in parameters.values()) < _CHEAP_TO_COPY_BYTES
    is_checked = not is_small and runtime.options.trains
    before = inventory.fingerprints(Kind.PARAMETER) if is_checked else {}
    copied = parameters if is_small else _likely_to_change(inventory)
    snapshot = inventory.snapshot(_kinds_rolled_back(Change.IN_EVALUATION), copied)
    try:
        yield
    finally:
        inventory.restore(snapshot)
    if is_checked:
        after = inventory.fingerprints(Kind.PARAMETER)
        enforce(Change.AFTER_EVALUATION, changed(before, after), runtime.notices)


def _likely_to_change(inventory: Inventory) -> set[str]:
    """Name the parameters that a forward pass writes, or that `eval()` may merge, as in LoRA."""
    mergers = [m for m in inventory.module.modules() if type(m).train is not nn.Module.train]
    merged = {parameter for module in mergers for parameter in module.parameters(recurse=False)}
    names = {name for name, parameter in inventory.parameters.items() if parameter in merged}
    return names | inventory.changed_by_forward


def _kinds_rolled_back(change: Change) -> Kind:
    """Return the kinds of state for which the policy undoes this change."""
    kinds = Kind(0)
    for (listed, kind), rule in POLICY.items():
        if listed is change and rule.action is Action.ROLL_BACK:
            kinds |= kind
    return kinds
