"""The objects that tell a task and its hooks about the run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.notices import Notices
from app.runs.monitoring.trackers import Trackers
from app.training.data.data_loaders import DataLoaders


@dataclass(frozen=True)
class Progress:
    """Where the run stands. Hooks get one, and so does a task that takes `progress`."""

    step: int  # optimizer steps done
    total_steps: int
    epoch: int  # counted from 0. In validation, it is the epoch of the last step
    step_in_epoch: int = 0
    ends_epoch: bool = False  # whether this step is its epoch's last, or the run's
    # "train", "val", "test" or "predict". In a forward pass it may also be "val/<name>".
    split: str = "train"
    # The remaining fields are set for a forward pass, and not for a hook.
    update: str | None = None  # the current update's name in `train.updates`
    micro_batch: int | None = None  # the micro-batch's index in its batch or set; None for padding
    samples: int = 0  # the number of samples in the micro-batch


def progress_at(step: int, loaders: DataLoaders) -> Progress:
    """Return the progress at the training step that follows `step` completed steps."""
    epochs, total = loaders.epochs, loaders.total_steps
    epoch = epochs.epoch_of(step)
    ends_epoch = step + 1 in (total, epochs.first_step(epoch + 1))
    return Progress(step, total, epoch, step - epochs.first_step(epoch), ends_epoch)


@dataclass
class Requests:
    """What a task may ask of the run. It must ask alike on every rank."""

    should_stop: bool = False  # end the run after this step, as if its patience had run out


@dataclass(frozen=True)
class RunSetup:
    """The `run` in a task's `setup(model, run)`, which runs before the strategy wraps the model."""

    config: Config
    total_steps: int
    # These two are None for an IterableDataset of unknown length.
    epochs: int | None
    steps_per_epoch: int | None
    data: Any  # what the `data` config has built
    sets: dict[str, list[str]]  # the names of the sets in each of "val", "test" and "predict"
    leave_out: Callable[[str], None]  # call it with a split that the task cannot score
    keep_batches_on_host: Callable[[], None]  # call it if the task moves batches to the device
    folder: Path | None  # None for a model that is thrown away after a trial
    device: Any
    ranks: Ranks
    notices: Notices
    reseed: Callable[[], None]  # call it after random draws that only some ranks make
    runtime: Runtime
    requests: Requests
    batches_in: Callable[[str], int]  # the number of passes in which a set is scored
    trackers: Trackers | None  # None unless the model is trained for a stored run

    @property
    def is_stored(self) -> bool:
        """Whether this is mode=train, and no trial, check or replay."""
        return self.trackers is not None
