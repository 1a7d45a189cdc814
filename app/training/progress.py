"""What a task and its hooks are told of the run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.config.schema import Config
from app.core.distributed.ranks import Ranks
from app.core.notices import Notices
from app.training.data.data_loaders import DataLoaders


@dataclass(frozen=True)
class Progress:
    step: int  # optimizer steps done
    total_steps: int
    epoch: int  # from 0. In validation, that of the last step
    step_in_epoch: int = 0
    ends_epoch: bool = False  # whether this step is its epoch's last, or the run's
    split: str = "train"  # or "val", "test" or "predict", and in a pass perhaps "val/<name>"
    # These are for a pass, and not for a hook.
    update: str | None = None  # its name in `train.updates`
    micro_batch: int | None = None  # its number in its batch or set. None if it counts for nothing
    samples: int = 0


def progress_at(step: int, loaders: DataLoaders) -> Progress:
    epochs, total = loaders.epochs, loaders.total_steps
    epoch = epochs.epoch_of(step)
    ends_epoch = step + 1 in (total, epochs.first_step(epoch + 1))
    return Progress(step, total, epoch, step - epochs.first_step(epoch), ends_epoch)


@dataclass(frozen=True)
class RunSetup:
    """For a task's `setup(model, run)`, which is called before the strategy wraps the model."""

    config: Config
    total_steps: int
    # These two are None for an IterableDataset of unknown length.
    epochs: int | None
    steps_per_epoch: int | None
    data: Any  # what the `data` config has built
    sets: dict[str, list[str]]  # of "val", "test" and "predict"
    leave_out: Callable[[str], None]  # a split that the task cannot score
    keep_batches_on_host: Callable[[], None]  # for a task that moves them to the device itself
    folder: Path | None  # None for a model that is thrown away after a trial
    device: Any
    ranks: Ranks
    notices: Notices
    reseed: Callable[[], None]  # after something that only some ranks do
