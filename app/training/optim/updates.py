"""The run's optimizers, and the updates that they make in a step.

An update is one gradient, with the optimizers that use it. By default a step has one update, which
all optimizers share. With `train.updates`, it has one for each optimizer named there.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import nn

from app.config.schema import Config
from app.core.checkpoint.stored import Stateful
from app.core.checkpoint.weights import check_storable
from app.core.distributed.base import Runtime
from app.core.optimizers import is_torch_optimizer
from app.errors import Refusal
from app.training.data.data_loaders import Length
from app.training.model.task_module import TaskModule
from app.training.optim.building import build_optimizers
from app.training.optim.optimizer import ScheduledOptimizer
from app.training.optim.schedules import TorchSchedule
from app.training.progress import Progress


@dataclass(eq=False)
class Update:
    """One gradient computation of a step, and the optimizers that use that gradient."""

    name: str | None  # its name in `train.updates`, or None if that is not set
    optimizers: list[ScheduledOptimizer]
    parameters: dict[str, nn.Parameter]  # those whose gradient it computes, clips and checks
    others: list[nn.Parameter]  # the parameters that only other updates train

    def __post_init__(self) -> None:
        self.every = min(optimizer.every for optimizer in self.optimizers)
        self.needs_closure = any(optimizer.needs_closure for optimizer in self.optimizers)

    def optimizers_at(self, step: int) -> list[ScheduledOptimizer]:
        """Return those of its optimizers that are due at this step."""
        return [optimizer for optimizer in self.optimizers if step % optimizer.every == 0]

    @contextmanager
    def others_frozen(self) -> Iterator[None]:
        """Freeze the parameters of the other updates, whose gradients would be thrown away."""
        frozen = [other.requires_grad_(False) for other in self.others if other.requires_grad]
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)


class Optimizers:
    """All of a run's optimizers, grouped into updates."""

    def __init__(
        self, config: Config, length: Length, module: TaskModule, runtime: Runtime
    ) -> None:
        self.all = list(build_optimizers(config, length, module, runtime))
        self.parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self.updates = [self._named_update(name) for name in config.train.updates or []]
        self.updates = self.updates or [Update(None, self.all, self.parameters, [])]
        for update in self.updates:
            if update.needs_closure:
                _check_closure(update, config)
        schedules = [optimizer.schedule for optimizer in self.all]
        self.torch_schedules = [each for each in schedules if isinstance(each, TorchSchedule)]
        self.has_plateau_scheduler = any(each.waits_for_plateau for each in self.torch_schedules)

    def set_lr(self, progress: Progress) -> None:
        for optimizer in self.all:
            optimizer.schedule.set_lr(progress)

    def lrs(self) -> dict[str | None, float | None]:
        return {optimizer.name: optimizer.lr for optimizer in self.all}

    def updates_at(self, step: int) -> list[Update]:
        """Return the updates that are due, except those whose parameters a hook has all frozen.

        If that leaves none, the first that is due is returned all the same.
        """
        if len(self.updates) == 1:
            return self.updates
        due = [update for update in self.updates if step % update.every == 0]
        trainable = [u for u in due if any(p.requires_grad for p in u.parameters.values())]
        return trainable or due[:1]

    def zero_grad(self) -> None:
        # The optimizers' own zero_grad would miss parameters that are in none of their groups.
        for parameter in self.parameters.values():
            parameter.grad = None

    def after_step(self, progress: Progress, metrics: Callable[[], dict[str, float]]) -> None:
        for schedule in self.torch_schedules:
            schedule.after_step(progress, metrics)

    def on_validation(self, step: int, metrics: dict[str, float], objective: str) -> None:
        for schedule in self.torch_schedules:
            schedule.on_validation(step, metrics, objective)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self.all:
                if optimizer.is_schedule_free:
                    stack.enter_context(optimizer.eval_mode())
            yield

    def check_storable(self) -> None:
        """Refuse an optimizer whose state could not be loaded again, long before a checkpoint."""
        for each in self.all:
            if not is_torch_optimizer(each.optimizer):
                states = [part.state_dict() for part in each.stateful_parts().values()]
                check_storable(states, f"the optimizer {type(each.optimizer).__name__}")

    def stateful_parts(self) -> dict[str, Stateful]:
        return {n: part for optimizer in self.all for n, part in optimizer.stateful_parts().items()}

    def _named_update(self, name: str) -> Update:
        (optimizer,) = (each for each in self.all if each.name == name)
        others = [p for key, p in self.parameters.items() if key not in optimizer.parameters]
        return Update(name, [optimizer], optimizer.parameters, others)


def _check_closure(update: Update, config: Config) -> None:
    """Refuse the settings with which an optimizer cannot step with a closure."""
    name = next(type(each.optimizer).__name__ for each in update.optimizers if each.needs_closure)
    start = f"{name} steps with a closure, and so cannot"
    if len(update.optimizers) > 1:
        raise Refusal(
            f"{start} share a gradient with another optimizer. List the optimizers in "
            "train.updates, which gives each its own passes."
        )
    if config.precision.name == "16-mixed":
        raise Refusal(
            f"{start} use the loss scale of 16-mixed. Use precision=bf16-mixed or "
            "precision=32-true."
        )
    if config.channels_last and any(p.ndim == 4 for p in update.parameters.values()):
        raise Refusal(f"{start} flatten channels_last weights. Set channels_last=false.")
