"""The update of a task that runs its own backward passes and steps its own optimizers.

That is Lightning's manual optimization. Each rank has one micro-batch, so the gradient of the whole
batch is complete after each backward pass, once the ranks have averaged it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from app.core.gradients.autograd import make_backward_add_zeros
from app.core.gradients.clipping import gradient_norm
from app.core.loading.batches import LocalBatch
from app.core.stop_sync import StopSync
from app.errors import Refusal
from app.runs.monitoring.metrics import UpdateMetrics
from app.runs.monitoring.observer import Observer
from app.safeguards.audit import Audit
from app.training.bad_steps import BadSteps
from app.training.model.wrapped import WrappedModel
from app.training.optim.updates import Optimizers

_BACKWARD, _STEP, _END = range(3)


class ManualUpdate:
    """Runs the task on this rank's micro-batch. The task calls `backward` and `step` meanwhile."""

    def __init__(
        self,
        model: WrappedModel,
        optimizers: Optimizers,
        bad_steps: BadSteps,
        audit: Audit,
        stop_sync: StopSync,
        observer: Observer,
    ) -> None:
        self._model, self._runtime, self._optimizers = model, model.runtime, optimizers
        self._bad_steps, self._audit = bad_steps, audit
        self._stop_sync, self._observer = stop_sync, observer
        self._parameters = optimizers.parameters
        # `GradScaler.unscale_` reads only this attribute of an optimizer.
        self.param_groups = [{"params": list(self._parameters.values())}]
        self.is_running = False

    def run(self, batch: LocalBatch, step: int) -> UpdateMetrics:
        """Run the task's step, in which it makes any number of updates."""
        runtime, buffers = self._runtime, self._model.buffers
        if batch.global_micro_batches > runtime.ranks.size:
            raise Refusal(
                "manual optimization needs one micro-batch a rank, and this batch has more. Raise "
                "dataloader.micro_batch_size to the size of the largest batch."
            )
        ((micro_batch, inputs),) = batch
        self._stop_sync.send(batch.bad_samples)
        self._stop_sync.raise_if_bad_sample()
        self._share = 0 if micro_batch.is_padding else len(micro_batch.samples) / batch.global_size
        self._step, self._metrics = step, UpdateMetrics(None, every=1)
        buffers.begin(runtime.ranks.size > 1 or self._bad_steps.allows_skipping)
        self._audit.before_forward(micro_batch, inputs)
        self._observer.before_forward(micro_batch, inputs)
        self._observer.on_phase("forward")
        self.is_running, self._is_bad = True, torch.tensor(False)
        try:
            with runtime.no_sync(True), runtime.batch_norm.shared(batch, micro_batch):
                self._metrics.passes += self._model.forward(micro_batch, inputs).metrics
                self._meet_at(_END)
        finally:
            self.is_running = False
        self._audit.after_forward()
        self._audit.after_last_backward()
        buffers.end_pass(self._share > 0, True)
        buffers.broadcast()
        if self._bad_steps.allows_skipping:
            buffers.roll_back(self._bad_steps.should_undo_buffers(self._is_bad, self._metrics))
        return self._metrics

    def backward(self, loss: Tensor, *arguments: Any, **options: Any) -> None:
        """Add the gradient of the whole batch to `.grad`. The arguments are `Tensor.backward`'s."""
        runtime, scaler = self._runtime, self._runtime.precision.scaler
        self._meet_at(_BACKWARD, loss)
        self._observer.on_phase("backward")
        parameters = list(self._parameters.values())
        earlier = [parameter.grad for parameter in parameters]
        self._optimizers.zero_grad()
        if (factor := self._share * runtime.ranks.size) != 1:
            loss = loss.float() * factor
        if factor == 0:
            make_backward_add_zeros(loss)
        with self._without_autocast():
            scaler.scale(loss).backward(*arguments, **options)
        self._observer.on_phase("communication")
        with torch.no_grad():
            if runtime.ranks.size > 1:
                runtime.average_by_hand(parameters)
            if scaler.is_enabled() and any(each.grad is not None for each in parameters):
                scaler.unscale_(self)  # type: ignore[arg-type]
                scaler.update()
            for parameter, gradient in zip(parameters, earlier, strict=True):
                if gradient is not None:
                    new = parameter.grad
                    parameter.grad = gradient if new is None else gradient.add_(new)
        self._observer.on_phase("forward")

    def step(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        """Call the closure and step the optimizer, unless its gradient is not finite."""
        (scheduled,) = (each for each in self._optimizers.all if each.optimizer is optimizer)
        self._meet_at(_STEP)
        if scheduled.needs_closure:
            return optimizer.step(lambda: self._mean_over_ranks(closure()))
        loss, metrics = closure(), self._metrics
        self._observer.on_phase("optimizer")
        self._observer.before_update()
        with self._without_autocast():
            if any(each.grad is not None for each in scheduled.parameters.values()):
                norm = gradient_norm(list(scheduled.parameters.values()), self._runtime)
                skip = self._bad_steps.should_skip(self._step, None, scheduled.parameters, norm)
                before = metrics.grad_norm
                metrics.grad_norm = norm if before is None else torch.hypot(before, norm)
                self._is_bad = self._is_bad | skip
                scheduled.step(self._step, skip)
        torch.clear_autocast_cache()  # which holds half-precision copies of the old weights
        self._observer.on_phase("forward")
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        """Return the gradients, since the task decides when they are cleared."""
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            if name in state:
                parameter.grad = self._runtime.placed_like(state[name], parameter)

    def _mean_over_ranks(self, loss: Tensor) -> Tensor:
        shares = self._runtime.ranks.all_gather(self._share and float(loss) * self._share)
        return torch.tensor(sum(shares))

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self._runtime.device.type, enabled=False)

    def _meet_at(self, call: int, *losses: Tensor) -> None:
        self._runtime.batch_norm.end_forward(list(losses))
        if not self._runtime.ranks.agree([call]):
            raise Refusal(
                "the ranks make different calls of manual_backward or optimizer.step(), so they "
                "would learn different things. Decide by batch_idx or global_step, and not by the "
                "data or the loss, or use strategy=none."
            )
