"""The two kinds of `scheduler`: a function of the step, and torch's `LRScheduler`."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from app.config.environment_values import digest
from app.config.schema import leaves
from app.core.checkpoint.optimizer_state import GroupSettings
from app.core.notices import Notices
from app.errors import Refusal, suggest
from app.training.data.data_loaders import Length
from app.training.optim.scaled_lr import ScaledGroupSettings
from app.training.progress import Progress

OBJECTIVE = "<the objective>"  # as a `monitor`, it stands for the run's objective
_SCHEDULED_SETTINGS = ("lr", "momentum", "betas")


class FactorSchedule:
    """Scales the learning rate by a stateless function `(step, total_steps) -> factor`."""

    def __init__(
        self,
        factor: Callable[[int, int], float],
        optimizer: Optimizer,
        length: Length,
        notices: Notices,
    ) -> None:
        self._factor, self._total_steps, self._notices = factor, length.steps, notices
        self.groups = ScaledGroupSettings(optimizer)

    def set_lr(self, progress: Progress) -> None:
        factor = float(self._factor(progress.step, self._total_steps))
        self.groups.scale_lr(factor)
        if factor != 1 and self.groups.has_group_without_lr:
            self._notices.add("the optimizer has lr=None, so the scheduler does not act")

    def note_changed_length(self, before: Length) -> None:
        """Add a notice if the run's new length changes the schedule."""
        step = min(before.steps, self._total_steps) - 1
        if self._factor(step, before.steps) != self._factor(step, self._total_steps):
            self._notices.add(_changed_length_notice(before.steps, self._total_steps, "step"))


@dataclass
class SchedulerEntry:
    """One of torch's schedulers, and when it advances."""

    scheduler: Any
    interval: str  # "step" or "epoch"
    frequency: int = 1  # it advances once in this many intervals or validations
    monitor: str | None = None  # the metric of a plateau scheduler
    strict: bool = True  # whether a monitor that is never logged ends the run
    count: int = 0  # the number of intervals or validations so far

    def is_due(self, progress: Progress) -> bool:
        """Tell whether its interval and frequency make it advance after this step."""
        if self.interval == "step":
            return (progress.step_in_epoch + 1) % self.frequency == 0
        return progress.ends_epoch and (progress.epoch + 1) % self.frequency == 0

    def intervals_in(self, length: Length) -> int:
        return length.steps if self.interval == "step" else length.epochs or 1


@dataclass
class _LatestMetrics:
    """What plateau schedulers may monitor. The names of its fields are keys in a checkpoint."""

    values: dict[str, float] = field(default_factory=dict)
    has_validation: bool = False  # whether a validation's scores are among them
    used_at: int = 0  # the last step before which the schedulers were given them


class TorchSchedule:
    """Advances the torch schedulers of one optimizer, and saves their state."""

    def __init__(
        self,
        parts: list[SchedulerEntry],
        optimizer: Optimizer,
        length: Length,
        notices: Notices,
        settings: Any,
        follows_length: bool,
    ) -> None:
        """Take over the schedulers, which were built from the part `settings` of the config.

        `follows_length` says whether they were given the run's length.
        """
        # At an epoch's end, the schedulers that advance by step go first.
        self._parts = sorted(parts, key=lambda part: part.interval != "step")
        self._optimizer, self._length, self._notices = optimizer, length, notices
        self._settings, self._follows_length = settings, follows_length
        self.waits_for_plateau = any(part.monitor for part in parts)
        self.is_of_task = False  # whether the task has built the optimizer, from `settings` too
        self.has_comparable_scores = True  # whether the checkpoint's scores compare with new ones
        # Prefer `initial_lr`, since a warm-up has changed `lr` by now, perhaps to 0.
        self._rates = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
        lengths = [part.intervals_in(length) for part in parts if not part.monitor]
        self._built_from = digest(
            [settings, [p.interval for p in parts], follows_length and lengths]
        )
        self._validated_step = 0
        # The config's plateau scheduler advances at each validation. A Lightning module's advances
        # by its interval, as under the Trainer, with the latest value of its metric.
        plateaus = [part for part in self._parts if part.monitor]
        self._by_interval = [
            part
            for part in plateaus
            if part.monitor != OBJECTIVE and (part.interval == "step" or length.epochs is not None)
        ]
        self._by_validation = [part for part in plateaus if part not in self._by_interval]
        if any(part.monitor != OBJECTIVE for part in self._by_validation):
            notices.add(
                "the training data has no __len__, so the plateau scheduler counts validations in "
                "place of epochs"
            )
        self._latest = _LatestMetrics()
        self.groups = GroupSettings(optimizer, left_out=_SCHEDULED_SETTINGS)
        # torch warns if a scheduler steps before its optimizer. Here that is intended: after a
        # skipped step, and when a new scheduler catches up with a resumed run.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")

    def set_lr(self, progress: Progress) -> None:
        """Advance each scheduler to this step or epoch, except those that follow validations."""
        for part in self._parts:
            due = progress.step if part.interval == "step" else progress.epoch
            while part.count < due and not part.monitor:
                part.count += 1
                if _position(part, progress) % part.frequency == 0:
                    part.scheduler.step()
        # Plateaus act only now, since the previous step may have been followed by a validation.
        if self._by_interval and progress.step > self._latest.used_at:
            self._latest.used_at = progress.step
            for part in self._by_interval:
                part.count = progress.step if part.interval == "step" else progress.epoch
                has_ended = part.interval == "step" or progress.step_in_epoch == 0
                if has_ended and _position(part, progress) % part.frequency == 0:
                    self._step_plateau(part)

    def after_step(self, progress: Progress, metrics: Callable[[], dict[str, float]]) -> None:
        """Keep a step's training metrics, if a plateau scheduler may need them.

        Calling `metrics` is a collective, and waits for the GPU.
        """
        if any(progress.ends_epoch or part.is_due(progress) for part in self._by_interval):
            self._latest.values |= metrics()

    def on_validation(self, step: int, metrics: dict[str, float], objective: str) -> None:
        """Keep a validation's metrics, and advance the schedulers that follow validations."""
        if step > self._validated_step and self.waits_for_plateau:
            self._latest.values |= metrics
            self._latest.has_validation = True
            for part in self._by_validation:
                part.count += 1
                if part.monitor != OBJECTIVE:
                    if part.count % part.frequency == 0:
                        self._step_plateau(part)
                elif objective in metrics:
                    part.scheduler.step(metrics[objective])
        self._validated_step = step

    def _step_plateau(self, part: SchedulerEntry) -> None:
        """Give a Lightning module's plateau scheduler the latest value of its metric."""
        name, values = str(part.monitor), self._latest.values
        # What is logged both by step and by epoch has Lightning's suffix on the step's value.
        if part.interval == "step" and f"{name}_step" in values:
            part.scheduler.step(values[f"{name}_step"])
        elif name in values:
            part.scheduler.step(values[name])
        elif part.strict and self._latest.has_validation:
            hint = suggest(name, values)
            raise Refusal(f"the scheduler monitors {name}, which is not logged. {hint}")
        elif part.strict and values:
            self._notices.add(
                f"the scheduler monitors {name}, which has no value before the first validation, "
                "so it does not act until then"
            )

    def check_length(self) -> None:
        """Refuse a OneCycleLR that is shorter than the run, since it would raise past its end."""
        for part in self._parts:
            needed = part.intervals_in(self._length) // part.frequency
            if isinstance(part.scheduler, OneCycleLR) and part.scheduler.total_steps < needed:
                raise Refusal(
                    f"OneCycleLR ends after {part.scheduler.total_steps} {part.interval}s, and the "
                    f"run has {needed}. Give it `total_steps: from_run`, or in a LightningModule "
                    "self.trainer.estimated_stepping_batches."
                )

    def note_changed_length(self, before: Length) -> None:
        """Add a notice if the run's new length stretches a schedule, or outlasts it."""
        for part in self._parts:
            if part.monitor:
                continue
            old, new = part.intervals_in(before), part.intervals_in(self._length)
            if self._follows_length and old != new:
                self._notices.add(_changed_length_notice(old, new, part.interval))
            elif old < new and old in leaves(self._settings):
                self._notices.add(
                    f"the schedule was made for {old} {part.interval}s, and the run now has {new}; "
                    f"write `from_run` in place of {old} to make it fit the run"
                )

    def state_dict(self) -> dict[str, Any]:
        groups = self._optimizer.param_groups
        return {
            "built_from": self._built_from,
            "rates": self._rates,
            "validated_step": self._validated_step,
            "latest": asdict(self._latest),
            "parts": [(part.count, part.scheduler.state_dict()) for part in self._parts],
            "groups": [
                {key: group[key] for key in _SCHEDULED_SETTINGS if key in group} for group in groups
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the schedulers' state, if they were built with the same settings.

        Otherwise loading would bring back the old settings. The new schedulers then start from 0,
        and `set_lr` advances them to the current step.
        """
        has_same_rates = state["rates"] == self._rates
        is_same = has_same_rates and state["built_from"] == self._built_from
        self._validated_step = state["validated_step"]
        # A checkpoint without `latest` is from a release whose plateaus acted at its validations.
        self._latest = _LatestMetrics(**state.get("latest", {"used_at": self._validated_step}))
        if not self.has_comparable_scores:
            self._latest = _LatestMetrics()
        if is_same:
            for part, (count, own) in zip(self._parts, state["parts"], strict=True):
                if self.has_comparable_scores or not part.monitor:
                    part.count = count
                    part.scheduler.load_state_dict(own)
        keeps_rates = is_same or (has_same_rates and all(part.monitor for part in self._parts))
        groups = self._optimizer.param_groups
        if keeps_rates:
            for group, stored in zip(groups, state["groups"], strict=True):
                # A momentum that no scheduler cycles and no hook may set comes from the config.
                keeps_momentum = "max_momentum" in group or (is_same and self.is_of_task)
                group.update({k: v for k, v in stored.items() if k == "lr" or keeps_momentum})
        if self.waits_for_plateau and not (is_same and self.has_comparable_scores):
            self._notices.add(
                "the scheduler's settings or the validation have changed, so its wait for a "
                f"plateau starts over; the learning rate was {state['groups'][0]['lr']:.4g}, and "
                f"is now {groups[0]['lr']:.4g}"
            )


def _position(part: SchedulerEntry, progress: Progress) -> int:
    """Return the count that `frequency` applies to. As in Lightning, steps count per epoch."""
    if part.interval == "epoch" or not progress.epoch:
        return part.count
    steps_per_epoch = (progress.step - progress.step_in_epoch) // progress.epoch
    return (part.count - 1) % steps_per_epoch + 1


def _changed_length_notice(old: int, new: int, interval: str) -> str:
    return (
        f"the schedule ends where the run ends, so it now spans {new} {interval}s, not {old}; the "
        "result differs from that of a run that had this length from its start"
    )
