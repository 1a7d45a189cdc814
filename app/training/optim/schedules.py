"""The two kinds of `scheduler`: a function of the step, and one of torch's."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from app.config.environment_values import digest
from app.config.schema import leaves
from app.core.notices import Notices
from app.errors import Refusal, suggest
from app.training.data.data_loaders import Length
from app.training.optim.state import GroupSettings
from app.training.progress import Progress

OBJECTIVE = "<the objective>"
_SCHEDULED = ("lr", "momentum", "betas")


class FactorSchedule:
    """`(step, total_steps) -> factor`, which holds no state."""

    def __init__(
        self,
        factor: Callable[[int, int], float],
        optimizer: Optimizer,
        length: Length,
        notices: Notices,
    ) -> None:
        self._factor, self._total_steps, self._notices = factor, length.steps, notices
        self.groups = GroupSettings(optimizer)

    def set_lr(self, progress: Progress) -> None:
        factor = float(self._factor(progress.step, self._total_steps))
        self.groups.scale_lr(factor)
        if factor != 1 and self.groups.has_group_without_lr:
            self._notices.add("the optimizer has lr=None, so the scheduler does not act")

    def note_other_length(self, before: Length) -> None:
        step = min(before.steps, self._total_steps) - 1
        if self._factor(step, before.steps) != self._factor(step, self._total_steps):
            self._notices.add(_stretched(before.steps, self._total_steps, "step"))


@dataclass
class Scheduling:
    """One of torch's schedulers, and when it advances."""

    scheduler: Any
    interval: str  # step or epoch
    frequency: int = 1  # of those intervals, or of validations
    monitor: str | None = None  # for a plateau: it then advances at validations, by this metric
    count: int = 0  # of the intervals or validations so far

    def intervals_in(self, length: Length) -> int:
        return length.steps if self.interval == "step" else length.epochs or 1


class TorchSchedule:
    def __init__(
        self,
        parts: list[Scheduling],
        optimizer: Optimizer,
        length: Length,
        notices: Notices,
        settings: Any,
        follows_length: bool,
    ) -> None:
        """`settings` are the part of the config that the schedulers were built from."""
        # At an epoch's end, those of the step come first.
        self._parts = sorted(parts, key=lambda part: part.interval != "step")
        self._optimizer, self._length, self._notices = optimizer, length, notices
        self._settings, self._follows_length = settings, follows_length
        self.waits_for_plateau = any(part.monitor for part in parts)
        self.has_comparable_scores = True  # with those of the checkpoint that is loaded
        # A warm-up has set `lr` by now, perhaps to 0.
        self._rates = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
        lengths = [part.intervals_in(length) for part in parts if not part.monitor]
        self._built_from = digest(
            [settings, [p.interval for p in parts], follows_length and lengths]
        )
        self._validated_step = 0
        self.groups = GroupSettings(optimizer, left_out=_SCHEDULED)
        # They also advance past a step that made no update, and are wound forward without any.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")

    def set_lr(self, progress: Progress) -> None:
        for part in self._parts:
            due = progress.step if part.interval == "step" else progress.epoch
            while part.count < due and not part.monitor:
                part.count += 1
                if _position(part, progress) % part.frequency == 0:
                    part.scheduler.step()

    def on_validation(self, step: int, metrics: dict[str, float], objective: str) -> None:
        for part in self._parts if step > self._validated_step else []:
            name = objective if part.monitor == OBJECTIVE else part.monitor
            if name in metrics:
                part.count += 1
                if part.count % part.frequency == 0:
                    part.scheduler.step(metrics[str(name)])
            elif part.monitor not in (None, OBJECTIVE):
                hint = suggest(str(name), metrics)
                raise Refusal(f"the scheduler monitors {name}, which is not logged. {hint}")
        self._validated_step = step

    def check_length(self) -> None:
        """OneCycleLR would raise once it is past its end."""
        for part in self._parts:
            needed = part.intervals_in(self._length) // part.frequency
            if isinstance(part.scheduler, OneCycleLR) and part.scheduler.total_steps < needed:
                raise Refusal(
                    f"OneCycleLR ends after {part.scheduler.total_steps} {part.interval}s, and the "
                    f"run has {needed}. Give it `total_steps: from_run`, or in a LightningModule "
                    "self.trainer.estimated_stepping_batches."
                )

    def note_other_length(self, before: Length) -> None:
        for part in [part for part in self._parts if not part.monitor]:
            old, new = part.intervals_in(before), part.intervals_in(self._length)
            if self._follows_length and old != new:
                self._notices.add(_stretched(old, new, part.interval))
            elif old < new and old in leaves(self._settings):
                self._notices.add(
                    f"the schedule was made for {old} {part.interval}s, and the run now has {new}; "
                    "`from_run` in place of that number would follow the run"
                )

    def state_dict(self) -> dict[str, Any]:
        groups = self._optimizer.param_groups
        return {
            "built_from": self._built_from,
            "rates": self._rates,
            "validated_step": self._validated_step,
            "parts": [(part.count, part.scheduler.state_dict()) for part in self._parts],
            "groups": [{key: group[key] for key in _SCHEDULED if key in group} for group in groups],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state would bring back old settings. With new ones, `set_lr` winds it forward."""
        has_same_rates = state["rates"] == self._rates
        is_same = has_same_rates and state["built_from"] == self._built_from
        self._validated_step = state["validated_step"]
        for part, (count, own) in zip(self._parts, state["parts"], strict=True) if is_same else []:
            if self.has_comparable_scores or not part.monitor:
                part.count = count
                part.scheduler.load_state_dict(own)
        keeps_rates = is_same or (has_same_rates and all(part.monitor for part in self._parts))
        groups = self._optimizer.param_groups
        for group, stored in zip(groups, state["groups"], strict=True) if keeps_rates else []:
            # A momentum that no scheduler cycles comes from the config.
            group.update({k: v for k, v in stored.items() if k == "lr" or "max_momentum" in group})
        if self.waits_for_plateau and not (is_same and self.has_comparable_scores):
            self._notices.add(
                "with other settings or scores, the scheduler waits for a plateau afresh; the "
                f"rate was {state['groups'][0]['lr']:.4g}, and is now {groups[0]['lr']:.4g}"
            )


def _position(part: Scheduling, progress: Progress) -> int:
    """As in Lightning, a frequency of steps is counted within each epoch."""
    if part.interval == "epoch" or not progress.epoch:
        return part.count
    steps_an_epoch = (progress.step - progress.step_in_epoch) // progress.epoch
    return (part.count - 1) % steps_an_epoch + 1


def _stretched(old: int, new: int, interval: str) -> str:
    return (
        f"the schedule ends where the run ends, so it now spans {new} {interval}s, not {old}; the "
        "result is not that of a run that had this length from its start"
    )
