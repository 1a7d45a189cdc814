"""Choosing the objective, the metric that picks the best weights, before training starts."""

from app.config.optimizers import optimizer_entries
from app.config.schema import Config
from app.core.notices import Notices
from app.errors import Refusal, suggest

_DEFAULT = "val/loss"


def choose_objective(
    config: Config, val_sets: list[str], has_after_split: bool, notices: Notices
) -> str:
    """Check `config.objective` and return it, or a substitute if the default is never reported.

    `val_sets` is empty, or ["val"], or has "val/<name>" for each of several sets. A task that
    `has_after_split` may report metrics under any name, so the name cannot be checked yet.
    """
    asked = config.objective
    # An update that some steps leave out has no metrics at each validation.
    each_step = {entry.name for entry in optimizer_entries(config) if entry.every == 1}
    updates = [f"train/{name}" for name in config.train.updates or [] if name in each_step]
    sources = [*val_sets, *(updates or ["train"])]
    has_known_source = any(asked.startswith(f"{each}/") for each in sources)
    if has_known_source or (has_after_split and asked != _DEFAULT):
        return asked
    if asked.startswith("val/") and not val_sets and (asked != _DEFAULT or config.train.patience):
        setting = "train.patience" if config.train.patience else f"objective={asked}"
        raise Refusal(f"{setting} needs a validation split. Give the data a `val`.")
    if asked != _DEFAULT:
        metric = asked.rpartition("/")[2]
        hint = suggest(asked, [f"{source}/{metric}" for source in sources])
        raise Refusal(
            f"objective={asked} is not a metric of a validation set, nor of an update that is made "
            f"at every step. {hint}"
        )
    reason = (
        "there are several validation sets" if val_sets else "the run scores no validation split"
    )
    notices.add(f"{reason}, so the objective is {sources[0]}/loss")
    return f"{sources[0]}/loss"
