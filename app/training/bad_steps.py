"""Steps whose loss or gradient is not finite. They make no update, and too many end the run.

All ranks have the same gradient norm, so they agree on a bad step without communicating. On a GPU,
the host learns of a bad step a few steps later.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.gradients.sparse import dense_values
from app.errors import Failure
from app.runs.monitoring.metrics import (
    NON_FINITE_ADVICE,
    StepMetrics,
    UpdateMetrics,
    require_finite,
)

# fp16's GradScaler halves its scale at each overflow. After this many overflows in a row, the scale
# cannot be their cause.
_MOST_OVERFLOWS = 30
# The names and norms of one step's gradients, by the name of the update.
_GradientNorms = dict[str | None, tuple[list[str], Tensor]]


class NotFinite(Failure):
    """A step that is not finite has ended the run. `step` lets the caller say how to replay it."""

    def __init__(self, fault: str, step: int, more_advice: str = "") -> None:
        super().__init__(f"error: {fault}. {NON_FINITE_ADVICE} {more_advice}".rstrip())
        self.step = step


class BadSteps:
    """Decides which updates to skip, and ends the run after over `limit` bad steps in a row."""

    def __init__(
        self, limit: int, runtime: Runtime, are_fused: bool = False, needs_closure: bool = False
    ) -> None:
        """`are_fused` says that all optimizers can skip an update by a flag on the GPU."""
        self._limit, self._runtime = limit, runtime
        self.allows_skipping = limit > 0
        self._checked_step = 0
        self._has_scaler = runtime.precision.scaler.is_enabled()
        self._counts = {"bad": 0, "overflows": 0}  # each counts consecutive steps
        # These are kept by step, so that an error can name the first gradient that is not finite.
        self._gradient_norms: defaultdict[int, _GradientNorms] = defaultdict(dict)
        # With a limit of 0 the run fails before it stores anything, so nothing needs undoing.
        waits_for_limit = limit > 0 and (self._has_scaler or not are_fused)
        # Otherwise the decision to skip stays on the GPU, and the step needs no sync.
        self.decides_on_host = (
            runtime.device.type == "cpu"
            or waits_for_limit
            or (self._has_scaler and not are_fused)  # as GradScaler.step would
            or needs_closure
        )
        if waits_for_limit and runtime.device.type != "cpu":
            runtime.notices.add(
                "train.max_bad_steps makes each step wait for the GPU, because this run uses "
                "16-mixed or an optimizer that is not fused"
            )

    def should_skip(
        self, step: int, update: str | None, parameters: Mapping[str, Tensor], norm: Tensor
    ) -> bool | Tensor:
        """Tell whether to skip the update of this name, with a bool or with a flag on the GPU.

        Call this before clipping, which would spread a NaN to all gradients.
        """
        if self.decides_on_host and math.isfinite(norm):
            return False
        gradients = {n: p.grad for n, p in parameters.items() if p.grad is not None}
        local = [self._runtime.to_local(dense_values(each)) for each in gradients.values()]
        # One kernel computes all norms. torch's public `get_total_norm` returns only their total.
        norms = torch.stack(torch._foreach_norm(local)).to("cpu", non_blocking=True)
        self._gradient_norms[step + 1][update] = list(gradients), norms
        return self.decides_on_host or ~norm.isfinite()

    def should_undo_buffers(self, is_bad: bool | Tensor, update: UpdateMetrics) -> bool | Tensor:
        """Tell whether to undo what this update's passes wrote to buffers.

        A bad update's writes are undone. But in fp16 a gradient overflow is routine, so an update
        whose loss is finite keeps its batch norm statistics.
        """
        if self._has_scaler and is_bad:
            return self._bad_loss(update) is not None
        return is_bad

    def check(self, metrics: StepMetrics) -> None:
        """Wait for a step's losses and gradient norms, and raise if the run must not go on.

        It is a collective. Steps must be checked in order, and one that was checked before is
        ignored.
        """
        step, counts = metrics.step, self._counts
        if step <= self._checked_step:
            return
        self._checked_step = step
        metrics.wait_for_values()
        bad = [update for update in metrics.updates if not _is_finite(update, step)]
        gradient_norms = self._gradient_norms.pop(step, {})
        if not bad:
            if any(update.grad_norm is not None for update in metrics.updates):
                counts.update(bad=0, overflows=0)
            return
        if self._has_scaler and all(self._bad_loss(update) is None for update in bad):
            counts["overflows"] += 1
            if counts["overflows"] <= _MOST_OVERFLOWS:
                return
        counts["bad"] += 1
        fault = f"{self._describe_fault(bad[0], gradient_norms)} at step {step}"
        if counts["bad"] > self._limit:
            steps = "step" if self._limit == 1 else "steps in a row"
            streak = f", after {self._limit} skipped {steps}" if self._limit > 0 else ""
            more = self._limit + 3
            advice = f"train.max_bad_steps={more} would skip up to {more} such steps in a row."
            raise NotFinite(fault + streak, step, advice)
        skipped = " or ".join(update.name for update in bad if update.name)
        of_skipped = f" of {skipped}" if skipped else ""
        self._runtime.notices.add(f"{fault}, so that step makes no update{of_skipped}")

    def fail_within_closure(self, step: int, update: UpdateMetrics) -> None:
        """End the run, because an optimizer's closure has met a value that is not finite.

        The step cannot be skipped, since the optimizer has already changed the weights and its own
        state.
        """
        fault = self._describe_fault(update, self._gradient_norms[step + 1])
        raise NotFinite(f"{fault} at weights that the optimizer tries in step {step + 1}", step + 1)

    def state_dict(self) -> dict[str, int]:
        return self._counts

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._counts = dict(state)

    def _describe_fault(self, update: UpdateMetrics, gradient_norms: _GradientNorms) -> str:
        """Say which loss or gradient is not finite, for a message. It is a collective."""
        if (loss := self._bad_loss(update)) is not None:
            of_update = f" of {update.name}" if update.name else ""
            return f"the loss{of_update} is {loss}"
        names, norms = gradient_norms.get(update.name, ([], torch.empty(0)))
        own = [name for name, norm in zip(names, norms, strict=True) if not norm.isfinite()]
        bad = {name for of_rank in self._runtime.ranks.all_gather(own) for name in of_rank}
        first = next((name for name in names if name in bad), None)
        return (
            f"the gradient of {first} is not finite" if first else "the gradient's norm overflows"
        )

    def _bad_loss(self, update: UpdateMetrics) -> float | None:
        """Return the first loss of any rank that is not finite, or None. It is a collective."""
        losses = [loss for own in self._runtime.ranks.all_gather(update.losses()) for loss in own]
        return next((loss for loss in losses if not math.isfinite(loss)), None)


def _is_finite(update: UpdateMetrics, step: int) -> bool:
    """Tell whether the gradient is finite. Raise if it is, and yet a loss is not."""
    if update.grad_norm is not None and not math.isfinite(update.grad_norm):
        return False
    # Under debug=anomaly, a bad loss is kept from reaching the gradient.
    for loss in update.losses():
        require_finite(loss, "loss", step)
    return True
