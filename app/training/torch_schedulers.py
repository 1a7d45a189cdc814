"""Building one of torch's schedulers from its config."""

from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from app.config.building import explained
from app.config.optimizers import OptimizerEntry
from app.config.optional_methods import parameters_of
from app.config.schema import leaves
from app.errors import Refusal
from app.loading.data_loaders import Length
from app.training.schedules import OBJECTIVE, Scheduling


def is_torchs_scheduler(built: object) -> bool:
    """A class of torch's kind, or a function that makes one, as transformers has."""
    if not isinstance(built, partial):
        return False
    is_class = isinstance(built.func, type) and issubclass(built.func, LRScheduler)
    return is_class or "optimizer" in parameters_of(built)


def build_scheduler(
    make: partial[Any], optimizer: Optimizer, entry: OptimizerEntry, length: Length, goal: str
) -> Scheduling:
    key, interval = entry.key("scheduler"), entry.scheduler_interval
    is_class = isinstance(make.func, type) and issubclass(make.func, ReduceLROnPlateau)
    if is_class and "mode" in parameters_of(make) and "mode" not in make.keywords:
        make = partial(make, mode=goal)
    count = length.epochs if interval == "epoch" else length.steps
    if count is None and "from_run" in leaves(entry.scheduler):
        raise Refusal(
            f"{key} needs the number of epochs, and the length of data.train is unknown. Give it "
            "a __len__, or use train.scheduler_interval=step."
        )
    try:
        scheduler = _called(make, optimizer, count)
    except Exception as error:
        raise explained(key, error) from None
    is_plateau = isinstance(scheduler, ReduceLROnPlateau)
    if is_plateau and scheduler.mode != goal:
        raise Refusal(
            f"{key}.mode={scheduler.mode}, but the objective's goal is {goal}. Make them the same."
        )
    if not is_plateau and interval is None:
        raise Refusal(
            f"{key} is one of torch's, which may advance after each step or each epoch. Add "
            "train.scheduler_interval=step or train.scheduler_interval=epoch."
        )
    return Scheduling(scheduler, interval or "epoch", monitor=OBJECTIVE if is_plateau else None)


def _called(value: Any, optimizer: Optimizer, count: int | None) -> Any:
    """With `from_run` replaced, and the optimizer given to it and to the schedulers within."""
    if isinstance(value, list):
        return [_called(item, optimizer, count) for item in value]
    if not is_torchs_scheduler(value):
        return count if isinstance(value, str) and value == "from_run" else value
    arguments = {key: _called(given, optimizer, count) for key, given in value.keywords.items()}
    if "optimizer" in parameters_of(value):
        return value(optimizer=optimizer, **arguments)
    return value(optimizer, **arguments)
