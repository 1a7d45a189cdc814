"""Restoring a run from a checkpoint, as far as that still applies after changes to the config."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from app.config.kinds import LENGTH, VALIDATE_EVERY
from app.core.checkpoint.stored import Checkpoint, Stateful
from app.core.distributed.base import Runtime
from app.core.notices import Notices
from app.core.optional_methods import LATE_EPOCH_HOOK, optional_method
from app.errors import Refusal
from app.runs.continuing import Start
from app.training.data.data_loaders import DataLoaders
from app.training.optim.updates import Optimizers
from app.training.state import TrainState


def restore(
    start: Start,
    parts: Mapping[str, Stateful],
    state: TrainState,
    optimizers: Optimizers,
    runtime: Runtime,
) -> None:
    """Load the checkpoint of `start`, if it has one, into the parts.

    A part whose stored state no longer applies, such as that of a replaced optimizer, is not loaded
    and stays as it was built.
    """
    if start.checkpoint is None:
        return
    checkpoint, notices = Checkpoint(start.checkpoint, runtime), runtime.notices
    left_out = set()
    sizes, sizes_now = checkpoint.state_of("data_sizes"), parts["data_sizes"].state_dict()
    if not start.in_place and sizes != sizes_now:
        left_out |= {"data_sizes"}
        notices.add(f"the data has changed in size, from {sizes} to {sizes_now}")
    if start.changed("data", "dataloader", "seed"):
        left_out |= {"iterable"}  # an iterable dataset then reads forward from its start
    if start.changed("model", "task"):
        left_out |= {"flags"}
    if start.changed("task._target_"):
        left_out |= {"task", "task_state", "task_at_best", "hooks", "weight_unit"}
        left_out |= {"attributes", "carried"}
        notices.add("the task has been replaced, so its stored state is not loaded")
    left_out |= set(_parts_of_replaced_optimizers(start, optimizers, notices))
    # Earlier scores can be compared with new ones only if none of these keys has changed.
    score_keys = ("objective", "goal", "task", "data", "debug", "train.ema")
    is_comparable = not start.changed(*score_keys) and sizes == sizes_now
    for schedule in optimizers.torch_schedules:
        schedule.has_comparable_scores = is_comparable
    checkpoint.load({n: part for n, part in parts.items() if n not in left_out})

    if not is_comparable:
        notices.add(
            "earlier validation scores cannot be compared with new ones, so the search for the "
            "best weights starts over"
        )
        state.load_state_dict(TrainState(state.step).state_dict())
    elif not start.in_place:  # a new run scores its weights itself
        state.metrics = state.scores("train")


def check_schedules(start: Start, loaders: DataLoaders, optimizers: Optimizers) -> None:
    """Check the schedules against the run's length, and the changes since the checkpoint."""
    changed = {change.key: change.before for change in start.changes}
    for schedule in optimizers.torch_schedules:
        schedule.check_length()
    if optimizers.has_plateau_scheduler and start.in_place and VALIDATE_EVERY in changed:
        raise Refusal(
            f"the scheduler waits for a plateau, so another {VALIDATE_EVERY} makes another "
            "experiment. Set it back, or start a new run from this one with resume= and another "
            "name."
        )
    if before := {key.removeprefix("train."): changed[key] for key in LENGTH if key in changed}:
        length = loaders.length(replace(loaders.config.train, **before))
        for optimizer in optimizers.all:
            optimizer.schedule.note_changed_length(length)


def note_epoch_ended_early(
    start: Start, step: int, loaders: DataLoaders, task: object, notices: Notices
) -> None:
    """Add a notice if a run that ended within an epoch goes on, so `after_epoch` runs twice."""
    was_last = any(c.key == "train.max_steps" and c.before == step for c in start.changes)
    goes_on = was_last and step < loaders.total_steps and not loaders.ends_an_epoch(step)
    if goes_on and any(optional_method(task, name) for name in ("after_epoch", LATE_EPOCH_HOOK)):
        notices.add(
            f"the run had ended within an epoch, at step {step}, so that epoch's end hook runs a "
            "second time; a run that had this length from its start would differ"
        )


def _parts_of_replaced_optimizers(
    start: Start, optimizers: Optimizers, notices: Notices
) -> Iterator[str]:
    """Yield the names of the checkpoint's parts that belong to a replaced optimizer."""
    had_no_names = not any(c.key == "optimizers" and c.before for c in start.changes)
    for optimizer in optimizers.all:
        key = f"optimizers.{optimizer.name}"
        if optimizer.name is None:
            is_replaced = start.changed("optimizer._target_") or not had_no_names
        else:
            is_replaced = start.changed(f"{key}.optimizer._target_", f"{key}.parameters")
        if is_replaced:
            which = "the optimizer" if optimizer.name is None else key
            notices.add(f"{which} has been replaced, so its stored state is not loaded")
            yield from optimizer.stateful_parts()
