"""What happens when a piece of the user's state changes.

docs/reference/safeguards.md gives the reasons.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor, nn

from app.core.fingerprints import changed
from app.core.notices import Notices
from app.core.system.machine import free_bytes
from app.core.system.memory import free_gpu_bytes
from app.errors import OWN_LOOP, join_names
from app.safeguards.inventory import Entry, Inventory, Kind, Snapshot

# A copy of the parameters may take these shares of the free memory. The rest is for the passes.
_SHARE_OF_GPU, _SHARE_OF_HOST = 0.25, 0.5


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
    LOST = auto()  # the run continues from a checkpoint that could not hold it


class Action(Enum):
    """What a run can do about a change of state."""

    KEEP = auto()
    ROLL_BACK = auto()  # with a notice, if the rule has a message
    WARN = auto()
    STOP_IF_EXACT = auto()  # and warn otherwise
    STOP = auto()


class Rule(NamedTuple):
    """One cell of the policy table."""

    action: Action
    message: str = ""  # a format string, which is given the entry's `path`


_CARRY_IT = f"For a state of each sample, such as an LSTM's, use step.carry in {OWN_LOOP}."
_RANKS_DIFFER = Rule(
    Action.STOP,
    "{path} differs between rank 0 and rank {rank} after step {step}: the task or the optimizer "
    "changes it using each rank's own data. Change it in the same way on all ranks, write to a "
    "buffer in the forward pass or in batch_loss, or use strategy=none.",
)
_UNDONE_AFTER_EVALUATION = Rule(
    Action.ROLL_BACK,
    "what scoring `{split}` writes to {path} is undone afterwards, so that the weights do not "
    "depend on how often the run validates; best.pt and weights.pt do not have it either",
)
_RESHAPED = Rule(
    Action.STOP,
    "{path} has appeared, gone or changed its shape since the model was built, so it cannot be "
    "kept equal on all ranks, or resumed. Create it with its final shape in __init__ or, if it is "
    "a cache, make it a buffer with persistent=False.",
)
_NOT_SAVED = Rule(
    Action.WARN,
    "{path} changes during training, and no checkpoint holds it; for a resume to repeat this run, "
    "make it a tensor, a number or a list of them",
)

# Any change that is not listed is kept, and nothing is said.
POLICY = {
    (Change.IN_LATER_PASS, Kind.PARAMETER): Rule(
        Action.STOP,
        "the forward pass changes the parameter {path}, and would do so {passes} times a step, "
        "once for each micro-batch. Change it in the task's after_step(model, progress) or in "
        "Lightning's on_train_batch_end, or keep it in a buffer.",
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
    (Change.IN_TRAINING, Kind.UNSAVED_ATTRIBUTE): _NOT_SAVED,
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
        "the parameter {path} changes in eval mode, and there is too little free memory to undo "
        "that, so the result would depend on how often the run validates. Change it in the "
        "task's after_step(model, progress).",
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
        "trainable is trained. Build it trainable, and freeze it in the task's before_step(model, "
        "progress), or in Lightning's on_train_epoch_start, until it is needed. Or unfreeze it in "
        f"{OWN_LOOP}.",
    ),
    (Change.GOT_GRADIENT, Kind.UNSAVED_PARAMETER): Rule(
        Action.WARN,
        "{path} gets a gradient, but is not trained, since no nn.Module of the run has it; make "
        "the task an nn.Module that holds it, or freeze it",
    ),
    # The rules for loose state apply only to that which a trial has shown to change the loss.
    (Change.IN_TRAINING, Kind.LOOSE): Rule(
        Action.WARN,
        "{path} changes during training, and no checkpoint holds it, so the run cannot be "
        "continued after a stop; make it a tensor, a number or a list of them",
    ),
    (Change.IN_LATER_PASS, Kind.LOOSE): Rule(
        Action.STOP_IF_EXACT,
        "{path} changes the loss, and each micro-batch changes it for the next, so the result "
        "depends on the number of micro-batches. Keep it in a buffer, which changes once a step, "
        "or set it in the task's before_step(model, progress) or in Lightning's "
        "on_train_batch_start. " + _CARRY_IT,
    ),
    (Change.BETWEEN_RANKS, Kind.LOOSE): Rule(
        Action.STOP_IF_EXACT,
        "{path} changes the loss, and each rank has its own, so the result depends on the number "
        "of ranks and the run cannot be continued. Keep it in a buffer, or use strategy=none. "
        + _CARRY_IT,
    ),
    (Change.IN_EVALUATION, Kind.LOOSE): Rule(
        Action.WARN,
        "{path} changes the loss, and scoring changes it, so the weights depend on how often the "
        "run validates; change it only in train mode, or keep it in a buffer",
    ),
    (Change.LOST, Kind.LOOSE): Rule(
        Action.STOP,
        "{path} changes the loss, and the checkpoint could not hold it, so the run would not "
        "continue to the same weights. To continue without that state, add safeguards=warn.",
    ),
}


def enforce(
    change: Change,
    entries: Iterable[Entry],
    notices: Notices,
    is_exact: bool = False,
    **details: object,
) -> None:
    """Stop the run or add a notice for the entries that have changed, once for each rule."""
    paths_by_rule: dict[Rule, list[str]] = {}
    for entry in entries:
        rule = POLICY.get((change, entry.kind), Rule(Action.KEEP))
        paths_by_rule.setdefault(rule, []).append(entry.path)
    for rule, (path, *others) in paths_by_rule.items():
        if rule.action is Action.STOP or (rule.action is Action.STOP_IF_EXACT and is_exact):
            notices.stop(rule.message.format(path=path, **details), kind=rule)
        elif rule.message:
            message = rule.message.format(path=path, **details)
            if others:
                message = f"{message.removesuffix('.')}. The same holds for {join_names(others)}"
            notices.warn(message, kind=rule)


@contextmanager
def undoing_evaluation(inventory: Inventory) -> Iterator[None]:
    """After the block, restore all state that the policy does not let an evaluation change.

    If there is no room for a copy of all parameters, and one without a copy changes, a run that
    trains is stopped.
    """
    runtime, carried = inventory.runtime, set(inventory.carried)
    snapshot = snapshot_all(inventory, _kinds_rolled_back(Change.IN_EVALUATION))
    is_checked = runtime.options.trains and runtime.notices.safeguards_are_on
    not_copied = inventory.parameters.keys() - snapshot.parameters.keys() if is_checked else set()
    before = inventory.fingerprints(Kind.PARAMETER, not_copied)
    carried_before = inventory.fingerprints(Kind.LOOSE, carried) if carried else {}
    try:
        yield
    finally:
        inventory.restore(snapshot)
    if carried and is_checked:
        written = changed(carried_before, inventory.fingerprints(Kind.LOOSE, carried))
        enforce(Change.IN_EVALUATION, written, runtime.notices)
    after = inventory.fingerprints(Kind.PARAMETER, not_copied)
    enforce(Change.AFTER_EVALUATION, changed(before, after), runtime.notices)


def snapshot_all(inventory: Inventory, kinds: Kind) -> Snapshot:
    """Copy the state of these kinds, and all parameters to wherever there is room for them.

    If there is none, only the parameters that are likely to change are copied.
    """
    runtime, parameters, kinds = inventory.runtime, inventory.parameters, kinds | Kind.PARAMETER
    size = sum(runtime.to_local(parameter).nbytes for parameter in parameters.values())
    if runtime.device.type == "cuda" and size < _SHARE_OF_GPU * free_gpu_bytes():
        return inventory.snapshot(kinds, parameters)
    fits_on_host = size * runtime.placement.ranks_per_node < _SHARE_OF_HOST * free_bytes()
    copied = parameters if fits_on_host else _likely_to_change(inventory)
    return inventory.snapshot(kinds, copied, on_host=True)


def has_room_for_a_trial(inventory: Inventory) -> bool:
    """Tell whether every rank can copy the tensors in its attributes. It is a collective."""
    runtime, on_gpu, on_host = inventory.runtime, 0, 0
    for array in inventory.loose_arrays():
        if isinstance(array, Tensor) and array.is_cuda:
            on_gpu += array.nbytes
        else:
            on_host += array.nbytes * runtime.placement.ranks_per_node
    is_short = on_host > _SHARE_OF_HOST * free_bytes()
    is_short |= on_gpu > 0 and on_gpu > _SHARE_OF_GPU * free_gpu_bytes()
    if is_short := runtime.ranks.is_true_on_any(is_short):
        runtime.notices.warn(
            "there is too little free memory to copy the tensors in the model's attributes, so the "
            "run cannot try whether its loss is a mean over samples, or whether an attribute "
            "changes the loss; run mode=verify to check both"
        )
    return not is_short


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
