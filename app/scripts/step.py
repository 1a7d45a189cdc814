"""The step that `session.steps` yields, on which a script runs its passes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from app.core.distributed.base import Runtime
from app.core.distributed.precision import HALF_DTYPES
from app.core.fingerprints import is_audited
from app.core.gradients.accumulation import GradientAccumulator
from app.core.gradients.clipping import gradient_norm
from app.core.gradients.loss_weights import LossWeights, weight_of
from app.core.loading.batches import LocalBatch, MicroBatch, part_start
from app.core.means import PassMetrics
from app.core.seeding import derive
from app.core.stop_sync import StopSync
from app.errors import Refusal
from app.runs.monitoring.metrics import UpdateMetrics
from app.runs.monitoring.observer import Observer
from app.scripts.carrying import CarriedRows
from app.scripts.cursor import Cursor
from app.scripts.gradients import HeldGradients
from app.scripts.modules import Modules
from app.scripts.rank_checks import DIFFERENT_BATCHES, meet_at
from app.scripts.reductions import check_reduction
from app.scripts.rules import Rules
from app.scripts.tracked import Tracked
from app.training.bad_steps import BadSteps
from app.training.model.task_module import checked_weight, scalars_of


@dataclass
class StepParts:
    """What all steps of a session share."""

    runtime: Runtime
    cursor: Cursor
    modules: Modules
    tracked: Tracked
    gradients: HeldGradients
    rules: Rules
    carried: CarriedRows
    bad_steps: BadSteps
    stop_sync: StopSync
    observer: Observer
    loss_weights: dict[int, LossWeights] = field(init=False)  # by the number of the pass

    def begin_loop(self) -> None:
        self.carried.clear()
        self.loss_weights = defaultdict(lambda: LossWeights(self.runtime.ranks))

    def state_dict(self) -> dict[int, float | None]:
        return {number: each.state_dict() for number, each in self.loss_weights.items()}

    def load_state_dict(self, state: dict[int, float | None]) -> None:
        for number, own in state.items():
            self.loss_weights[number].load_state_dict(own)


class Step:
    """One global batch. Iterating over it is a pass, which yields this rank's micro-batches.

    At the end of a pass, `.grad` has gained the gradient of the whole global batch.

    Example:
        optimizer.zero_grad()
        for inputs, labels in step:
            step.backward(cross_entropy(model(inputs), labels))
        optimizer.step()
    """

    def __init__(
        self, parts: StepParts, batch: LocalBatch, number: int, index: int, order: int
    ) -> None:
        self.number = number  # within the run, counted from 1 as in the logs
        self.index = index  # within the loader, counted from 0 as `enumerate` would
        self.size = batch.global_size  # the number of samples, over all ranks
        self.updates: list[UpdateMetrics] = []
        self.is_over = False
        self._parts, self._runtime, self._batch = parts, parts.runtime, batch
        self._order = order  # a checksum of the global batch's indices
        self._pass: _Pass | None = None

    def __iter__(self) -> Iterator[Any]:
        parts = self._parts
        if self.is_over:
            raise Refusal(
                "this step has ended. Run `for batch in step` before session.steps yields the next "
                "step."
            )
        parts.rules.require_between_passes("another loop over the step")
        call = f"`for batch in step` of step {self.number}"
        if not meet_at(call, self._runtime.ranks, self._order):
            self._runtime.notices.stop(DIFFERENT_BATCHES, kind=DIFFERENT_BATCHES)
        self._pass = _Pass(parts, self._batch, self.number, len(self.updates))
        with parts.rules.during_pass():
            yield from self._pass.micro_batches()
        self.updates.append(self._pass.finish())
        self._pass = None
        parts.cursor.reseed()

    def backward(self, loss: Tensor, weight: float | Tensor | None = None) -> None:
        """Add the gradient of this micro-batch's loss. Call it once for each micro-batch.

        The loss must be a mean. `weight` is what it is a mean over, if that is not the samples.

        Example:
            step.backward(model(**batch).loss, weight=(batch["labels"] != -100).sum())
        """
        self._current("step.backward").backward(loss, weight)

    def carry(self, **tensors: Any) -> None:
        """Hand tensors with a row for each sample on to the same rows of the next step.

        They are detached. A value may also be a tuple of such tensors.

        Example:
            output, hidden = model(inputs, step.carried("hidden"))
            step.carry(hidden=hidden)
        """
        self._parts.carried.add(self._current("step.carry").micro_batch, tensors)

    def carried(self, name: str) -> Any:
        """Return this micro-batch's rows of what the last step carried, or None in a first step.

        Example:
            hidden = step.carried("hidden")
        """
        batch, index = self._batch, self._current("step.carried").micro_batch.index
        bounds = [part_start(n, batch.global_micro_batches, self.size) for n in (index, index + 1)]
        return self._parts.carried.rows(name, slice(*bounds))

    def mean_loss(self) -> float:
        """Return the last pass's loss over the whole global batch. Every rank must call this.

        Example:
            loss = step.mean_loss()
            if session.is_main:
                print(step.number, loss)
        """
        self._parts.rules.require_between_passes("step.mean_loss()")
        if not self.updates:
            raise Refusal("step.mean_loss() has no loss yet. Call it after `for batch in step`.")
        meet_at("step.mean_loss()", self._runtime.ranks)
        self._runtime.wait_for_device()
        has_samples = self.updates[-1].grad_norm is not None
        return float(self.updates[-1].loss(self._runtime.ranks)) if has_samples else 0.0

    def log_mean(self, values: dict[str, Any]) -> None:
        """Log the mean of these values of a micro-batch over the global batch, as the loss is."""
        scalars = scalars_of(values)
        self._current("session.log").scalars.update({f"/{n}": v for n, v in scalars.items()})

    def _current(self, call: str) -> "_Pass":
        if self._pass is None:
            raise Refusal(f"{call} is outside `for batch in step`. Move it into that loop.")
        return self._pass


class _Pass:
    """One loop of a script over a step's micro-batches, which the `GradientAccumulator` adds up."""

    def __init__(self, parts: StepParts, batch: LocalBatch, step: int, number: int) -> None:
        self._parts, self._runtime = parts, parts.runtime
        self._batch, self._step, self._number = batch, step, number
        self._metrics = UpdateMetrics(f"pass{number + 1}" if number else None, every=1)
        place = parts.cursor.place
        # Each outermost loop may train in another way, and so gets the audits of a run's start.
        is_due = is_audited(step) or (place.epoch <= 0 and is_audited(place.batch + 1))
        self._is_audited = is_due and parts.runtime.notices.safeguards_are_on
        self._parameters = parts.modules.trained()
        self._earlier = parts.gradients.set_aside(self._parameters.values())
        self._accumulator = GradientAccumulator(
            parts.runtime,
            self._parameters.values(),
            parts.modules.buffers,
            parts.loss_weights[number],
            parts.tracked.optimizers,
            parts.stop_sync,
            may_be_undone=parts.bad_steps.allows_skipping,
        )
        self._accumulator.begin(batch)

    def micro_batches(self) -> Iterator[Any]:
        observer, modules = self._parts.observer, self._parts.modules
        for micro_batch, inputs in self._accumulator.micro_batches():
            self.micro_batch: MicroBatch = micro_batch
            self.scalars: dict[str, Any] = {}
            self._weight: float | None = None  # until `backward`
            self._note_gradients()
            observer.before_forward(micro_batch, inputs)
            observer.on_phase("forward")
            modules.begin_forward(trains=True)
            with self._runtime.seeded_autocast(derive(micro_batch.seed, "pass", self._number)):
                yield inputs
            modules.end_forward()
            if self._weight is None:
                raise Refusal(
                    "a micro-batch has ended without step.backward(loss). Write that in place of "
                    "loss.backward(). To ignore a micro-batch, call step.backward(loss, weight=0)."
                )
            # A rank that has called a norm layer after its backward pass waits for the others here.
            self._runtime.batch_norm.end_forward([])
            self._refuse_changed_gradients()
            if self._weight:
                self._metrics.passes.append(
                    PassMetrics(self._weight, self.scalars, micro_batch.index)
                )

    def backward(self, loss: Tensor, weight: float | Tensor | None) -> None:
        self._check_backward(loss)
        given = None if weight is None else checked_weight(weight)
        self._weight = weight_of(self.micro_batch, given)
        self.scalars |= scalars_of({"loss": loss})
        if self._is_audited and self._batch.global_micro_batches > 1 and weight is None:
            check_reduction(loss, len(self.micro_batch.samples), self._runtime)
        refuse_strangers = self._parts.rules.refuse_strangers(loss) if self._is_audited else None
        self._runtime.batch_norm.end_forward([loss])
        self._parts.observer.on_phase("backward")
        try:
            with self._without_autocast():
                self._accumulator.backward(self._runtime.end_forward(loss), given)
        except RuntimeError as error:
            if self._number:
                error.add_note(
                    "This is a later pass over the step. If its loss uses a tensor of an earlier "
                    "pass, compute that again, since it belongs to one micro-batch alone."
                )
            raise
        if refuse_strangers:
            refuse_strangers()
        self._note_gradients()

    def finish(self) -> UpdateMetrics:
        """Complete the gradient over the ranks, add the earlier one, and return the metrics."""
        parts, accumulator, metrics = self._parts, self._accumulator, self._metrics
        parts.observer.after_last_backward()
        parts.observer.on_phase("communication")
        has_gradient = accumulator.reduce()  # False if all loss weights of the batch are 0
        parts.carried.end_pass(len(self._batch.micro_batches))
        parts.observer.on_phase("optimizer")
        if has_gradient:
            self._unscale_and_check()
        else:
            for parameter in accumulator.parameters:
                parameter.grad = None
        parts.gradients.add_back(self._earlier)
        parts.rules.drop_spoiled_within_closure()
        return metrics

    def _unscale_and_check(self) -> None:
        """Undo fp16's loss scaling, so the script needs no GradScaler, and find an overflow."""
        parts, accumulator, metrics = self._parts, self._accumulator, self._metrics
        bad_steps, scaler = parts.bad_steps, self._runtime.precision.scaler
        if scaler.is_enabled() and any(p.grad is not None for p in accumulator.parameters):
            accumulator.unscale()
            scaler.update()
        parts.observer.before_update()
        metrics.grad_norm = gradient_norm(accumulator.parameters, self._runtime)
        skip = bad_steps.should_skip(
            self._step - 1, metrics.name, self._parameters, metrics.grad_norm
        )
        # A flag on the GPU is not awaited. If it is set, the run fails before it stores anything.
        if skip is True:
            parts.gradients.spoil(accumulator.parameters)
            if bad_steps.allows_skipping:
                accumulator.undo_buffer_writes(bad_steps.should_undo_buffers(skip, metrics))

    def _check_backward(self, loss: Tensor) -> None:
        if self._weight is not None:
            raise Refusal(
                "step.backward is called twice for one micro-batch. Give it the sum of the losses, "
                "or iterate over the step a second time."
            )
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise Refusal(
                "step.backward needs a tensor of one number that has a gradient. Give it the mean "
                "loss, without .item() or .detach()."
            )
        if self._parts.modules.has_unfrozen():
            raise Refusal(
                "a parameter is unfrozen for the first time within `for batch in step`. Unfreeze "
                "it before that loop."
            )
        self._refuse_changed_gradients()

    def _without_autocast(self) -> AbstractContextManager[object]:
        if self._runtime.precision.name not in HALF_DTYPES:
            return nullcontext()
        return torch.autocast(self._runtime.device.type, enabled=False)

    def _note_gradients(self) -> None:
        if self._is_audited:
            self._versions = list(map(_gradient_version, self._accumulator.parameters))

    def _refuse_changed_gradients(self) -> None:
        """Stop the run if the script's own code has changed a gradient since it was last noted."""
        if not self._is_audited:
            return
        if self._versions != list(map(_gradient_version, self._accumulator.parameters)):
            self._runtime.notices.stop(
                "the script changes a gradient within `for batch in step`, as loss.backward() or "
                "clipping does. Give all losses to one step.backward, take the gradient of an "
                "input with torch.autograd.grad, and change `.grad` only after that loop.",
                kind="changed gradient",
            )


def _gradient_version(parameter: nn.Parameter) -> int | None:
    return None if parameter.grad is None else parameter.grad._version
