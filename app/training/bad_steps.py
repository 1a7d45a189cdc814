"""Steps whose loss or gradient is not finite. They make no update, and too many end the run.

All ranks have the same gradient norm, so they agree on a bad step without a word. On a GPU, the
host learns of it a few steps later.
"""

import math

import torch
from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.gradients.sparse import dense_values
from app.errors import Failure
from app.runs.monitoring.metrics import ADVICE, StepMetrics, UpdateMetrics, require_finite
from app.training.optim.updates import Optimizers, Update

# fp16's scaler halves its scale at each. After this many, the scale is not the cause.
_MOST_OVERFLOWS = 30


class NotFinite(Failure):
    """A step has ended the run. Whoever knows the run's folder can tell how to replay it."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class BadSteps:
    def __init__(self, limit: int, optimizers: Optimizers, runtime: Runtime) -> None:
        self._limit, self._runtime = limit, runtime
        self.allows_skipping = limit > 0
        self._checked_step = 0
        self._has_scaler = runtime.precision.scaler.is_enabled()
        self._counts = {"bad": 0, "overflows": 0}  # in a row
        # By step and update: the gradients' names and norms, for naming the first that is bad.
        self._suspects: dict[tuple[int, str | None], tuple[list[str], Tensor]] = {}
        are_fused = all(optimizer.is_fused for optimizer in optimizers.all)
        # With a limit of 0 the run fails before it stores anything, so nothing needs undoing.
        waits_for_limit = limit > 0 and (self._has_scaler or not are_fused)
        self.decides_on_host = (
            runtime.device.type == "cpu"
            or waits_for_limit
            or (self._has_scaler and not are_fused)  # as GradScaler.step would
            or any(update.needs_closure for update in optimizers.updates)
        )
        if waits_for_limit and runtime.device.type != "cpu":
            runtime.notices.add(
                "train.max_bad_steps makes each step wait for the GPU, in 16-mixed or with an "
                "optimizer that is not fused"
            )

    def should_skip(self, step: int, update: Update, norm: Tensor) -> bool | Tensor:
        """Whether to skip this update. Call it before clipping spreads a NaN to all gradients."""
        if self.decides_on_host and math.isfinite(norm):
            return False
        gradients = {n: p.grad for n, p in update.parameters.items() if p.grad is not None}
        local = [self._runtime.to_local(dense_values(each)) for each in gradients.values()]
        # One kernel for all of them, which torch has under this name alone.
        norms = torch.stack(torch._foreach_norm(local))
        self._suspects[step + 1, update.name] = list(gradients), norms.to("cpu", non_blocking=True)
        return self.decides_on_host or ~norm.isfinite()

    def drops_writes(self, is_bad: bool | Tensor, update: UpdateMetrics) -> bool | Tensor:
        """An overflow is routine in fp16, and such a step keeps its batch norm statistics."""
        return self._bad_loss(update) is not None if self._has_scaler and is_bad else is_bad

    def check(self, metrics: StepMetrics) -> None:
        """Wait for a step's values, and raise if the run must not go on.

        It is a collective. Steps must come in order, and one that comes again is passed over.
        """
        step, counts = metrics.step, self._counts
        if step <= self._checked_step:
            return
        self._checked_step = step
        metrics.wait_for_values()
        bad = [update for update in metrics.updates if not _is_sound(update, step)]
        suspects = {u.name: self._suspects.pop((step, u.name), None) for u in metrics.updates}
        if not bad:
            if any(update.grad_norm is not None for update in metrics.updates):
                counts.update(bad=0, overflows=0)
            return
        if self._has_scaler and all(self._bad_loss(update) is None for update in bad):
            counts["overflows"] += 1
            if counts["overflows"] <= _MOST_OVERFLOWS:
                return
        counts["bad"] += 1
        fault = f"{self._fault(bad[0], suspects[bad[0].name])} at step {step}"
        if counts["bad"] > self._limit:
            streak = f", after {self._limit} skipped steps in a row" * (self._limit > 0)
            raise NotFinite(
                f"error: {fault}{streak}. {ADVICE} train.max_bad_steps={self._limit + 3} would "
                f"skip up to {self._limit + 3} such steps in a row.",
                step,
            )
        skipped = " or ".join(update.name for update in bad if update.name)
        self._runtime.notices.add(
            f"{fault}, so that step makes no update{f' of {skipped}' * bool(skipped)}"
        )

    def fail_within_closure(self, step: int, update: UpdateMetrics) -> None:
        """The optimizer has moved the weights and its state by then, so there is no skipping."""
        fault = self._fault(update, self._suspects.pop((step + 1, update.name), None))
        raise NotFinite(
            f"error: {fault} at weights that the optimizer tries in step {step + 1}. {ADVICE}",
            step + 1,
        )

    def state_dict(self) -> dict[str, int]:
        return self._counts

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._counts = dict(state)

    def _fault(self, update: UpdateMetrics, suspects: tuple[list[str], Tensor] | None) -> str:
        if (loss := self._bad_loss(update)) is not None:
            return f"the loss{f' of {update.name}' * bool(update.name)} is {loss}"
        names, norms = suspects or ([], torch.empty(0))
        own = [name for name, norm in zip(names, norms, strict=True) if not norm.isfinite()]
        bad = {name for of_rank in self._runtime.ranks.all_gather(own) for name in of_rank}
        first = next((name for name in names if name in bad), None)
        return (
            f"the gradient of {first} is not finite" if first else "the gradient's norm overflows"
        )

    def _bad_loss(self, update: UpdateMetrics) -> float | None:
        losses = [loss for own in self._runtime.ranks.all_gather(update.losses()) for loss in own]
        return next((loss for loss in losses if not math.isfinite(loss)), None)


def _is_sound(update: UpdateMetrics, step: int) -> bool:
    if update.grad_norm is not None and not math.isfinite(update.grad_norm):
        return False
    for loss in update.losses():  # which debug=anomaly keeps from reaching the gradient
        require_finite(loss, "loss", step)
    return True
