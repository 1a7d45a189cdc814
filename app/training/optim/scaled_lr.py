"""Learning rates that are each group's base rate times a schedule's factor."""

from typing import Any

from torch.optim import Optimizer

from app.core.checkpoint.optimizer_state import GroupSettings
from app.core.optimizers import is_torch_optimizer


class ScaledGroupSettings(GroupSettings):
    """Scales the groups' learning rates, and saves their base rates instead of the scaled ones."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._base_lrs = [settings.get("lr") for settings in self._configured]
        self.has_group_without_lr = any(lr is None for lr in self._base_lrs)
        self._factor = 1.0

    def scale_lr(self, factor: float) -> None:
        self._factor = factor
        for group, base in zip(self._optimizer.param_groups, self._base_lrs, strict=True):
            if base is not None:
                group["lr"] = base * factor

    def keep_adapted_lr(self) -> None:
        """Adopt an `lr` that the optimizer changed in its step, or the schedule would undo it."""
        if not is_torch_optimizer(self._optimizer) and self._factor:
            for number, group in enumerate(self._optimizer.param_groups):
                base = self._base_lrs[number]
                if base is not None and group["lr"] != base * self._factor:
                    self._base_lrs[number] = group["lr"] / self._factor

    def current_settings(self) -> list[dict[str, Any]]:
        pairs = zip(super().current_settings(), self._base_lrs, strict=True)
        return [settings if base is None else settings | {"lr": base} for settings, base in pairs]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        super().load_state_dict(state)
        groups = zip(self._optimizer.param_groups, state, strict=False)
        for number, (group, changed) in enumerate(groups):
            if "lr" in changed and self._base_lrs[number] is not None:
                self._base_lrs[number] = group["lr"]
