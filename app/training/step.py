"""One optimizer step, on the gradient of the loss over the whole global batch.

Each rank runs a forward and a backward pass for each of its micro-batches. Their gradients are
added up, over the passes and over the ranks, and then every rank changes its weights alike.

That whole sequence is called an update. A step usually has one. A GAN has two on the same batch,
one for each optimizer that `train.updates` names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.gradients.accumulation import GradientAccumulator
from app.core.gradients.clipping import clip_gradients, gradient_norm
from app.core.gradients.loss_weights import LossWeights
from app.core.loading.bad_samples import BadSample
from app.core.loading.batches import LocalBatch, MicroBatch
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_all
from app.core.stop_sync import StopSync
from app.core.system.memory import PassOutOfMemory, catch_out_of_memory
from app.runs.monitoring.metrics import StepMetrics, UpdateMetrics
from app.runs.monitoring.observer import Observer
from app.safeguards.audit import Audit
from app.safeguards.inventory import Kind
from app.training.bad_steps import BadSteps
from app.training.data.data_loaders import DataLoaders
from app.training.hooks import Hooks
from app.training.manual_update import ManualUpdate
from app.training.model.batch_loss import BatchLoss
from app.training.model.task_module import TaskOutput
from app.training.model.wrapped import WrappedModel
from app.training.optim.updates import Optimizers, Update
from app.training.progress import Progress
from app.training.side_by_side import SideBySidePasses


class TrainStep:
    """Runs one optimizer step each time it is called with this rank's share of a batch."""

    def __init__(
        self,
        loaders: DataLoaders,
        model: WrappedModel,
        optimizers: Optimizers,
        stop_sync: StopSync,
        observer: Observer,
    ) -> None:
        config, runtime = loaders.config, model.runtime
        self.loaders, self.model, self.optimizers = loaders, model, optimizers
        self.runtime, self.observer = runtime, observer
        self.clip_norm = config.train.clip_norm
        self.scaler = runtime.precision.scaler  # it does nothing except in fp16
        self.hooks = Hooks(model.module, runtime, config.seed)
        # The audit compares the model's state before and after some passes, for the safeguards.
        self.audit = Audit(
            model.inventory,
            model.carried,
            [each.optimizer for each in optimizers.all],
            partial(model.trial_loss, [update.name for update in optimizers.updates]),
        )
        self.side_by_side = SideBySidePasses(model)
        self.bad_steps = BadSteps(
            config.train.max_bad_steps,
            runtime,
            are_fused=all(optimizer.is_fused for optimizer in optimizers.all),
            needs_closure=any(update.needs_closure for update in optimizers.updates),
        )
        may_skip = config.is_lightning()  # a training_step may return None
        # A task's `batch_loss` is one loss of the whole batch, so its passes need no weights.
        self.loss_weights = None if model.batch_loss else LossWeights(runtime.ranks, may_skip)
        self.accumulators = {
            update: GradientAccumulator(
                runtime,
                update.parameters.values(),
                model.buffers,
                self.loss_weights,
                [each.optimizer for each in update.optimizers],
                stop_sync,
                may_be_undone=bool(loaders.auto_sizes or config.train.max_bad_steps),
            )
            for update in optimizers.updates
        }
        # A task may make the update itself, see the batch first, or run its own backward passes.
        task = model.module.task
        self.make_update = optional_method(task, "make_update")
        self.note_batch = optional_method(task, "note_batch")
        self.manual: ManualUpdate | None = None
        if take_manual_update := optional_method(task, "take_manual_update"):
            self.manual = ManualUpdate(
                model, optimizers, self.bad_steps, self.audit, stop_sync, observer
            )
            take_manual_update(self.manual)
        # A step that goes through its batch only once can be done again if it runs out of memory.
        first, *later = optimizers.updates
        self.reads_batch_once = not (later or first.needs_closure or model.batch_loss)

    def __call__(self, batch: LocalBatch, progress: Progress) -> StepMetrics:
        """Make the step's updates, with the task's hooks around them."""
        if self.note_batch or not self.reads_batch_once:
            batch = self.loaders.train.load_all_inputs(batch)
        if self.note_batch:
            self.note_batch(batch)
        self.optimizers.set_lr(progress)
        self.hooks.before_step(progress)

        update_metrics = []
        for update in self.optimizers.updates_at(progress.step):
            self.model.module.progress = (
                replace(progress, update=update.name) if update.name else progress
            )
            if self.manual:
                update_metrics.append(self.manual.run(batch, progress.step))
                continue
            with update.others_frozen():
                update_metrics.append(self.run_update(update, batch, progress.step))
        if not self.manual and any(metrics.grad_norm is not None for metrics in update_metrics):
            self.scaler.update()

        hook_metrics = self.hooks.after_step(progress)
        self.model.ema.update()
        self.observer.on_phase("other")
        return StepMetrics(
            step=progress.step + 1,
            samples=batch.global_size,
            lrs=self.optimizers.lrs(),
            updates=update_metrics,
            hook_metrics=hook_metrics,
            ends_epoch=progress.ends_epoch,
            runtime=self.runtime,
        )

    def run_update(
        self, update: Update, batch: LocalBatch, step: int, in_closure: bool = False
    ) -> UpdateMetrics:
        """Compute the gradient of the global batch, clip it, and step the update's optimizers.

        The closure of an optimizer such as L-BFGS calls this method again with `in_closure`. That
        call returns after clipping, and steps no optimizer.
        """
        observer, accumulator = self.observer, self.accumulators[update]
        metrics = UpdateMetrics(update.name, update.every)

        # Run a forward and a backward pass for each of this rank's micro-batches. A rank with
        # fewer than the others gets one more as padding, whose gradient is zero.
        accumulator.begin(batch)
        with self.undone_on_failure(accumulator, batch):
            forward = self.model.forward
            if self.model.batch_loss:
                # A loss over the whole batch needs all outputs first. This runs those passes.
                forward = BatchLoss(
                    self.model, batch, self.audit.after_forward, accumulator.may_run_side_by_side
                ).forward
            run_pass = partial(self.run_pass, forward, accumulator, metrics)
            if accumulator.may_run_side_by_side:  # for batch_norm=global
                self.side_by_side.run_passes(accumulator, run_pass)
            else:
                accumulator.run_passes(run_pass)
        self.audit.after_last_backward()
        observer.after_last_backward()

        # Reduce the gradient over the ranks.
        observer.on_phase("communication")
        has_gradient = accumulator.reduce()  # False if all loss weights of the batch are 0
        if self.loss_weights and self.loss_weights.was_partly_skipped:
            self.runtime.notices.warn(
                "training_step has returned None for some micro-batches of a step, and the others "
                "still count, so the result depends on how a batch is cut"
            )

        # Unscale the gradient, and update the weights. A task may put code around that.
        observer.on_phase("optimizer")
        apply = partial(self.apply_gradient, update, batch, step, metrics, in_closure)
        if has_gradient:
            accumulator.unscale()
            observer.before_update()
            self.hooks.call("after_backward", self.model.module.progress)
            if self.make_update and not in_closure:
                closure = partial(self.closure, update, batch, step)
                seed_all(derive(self.loaders.config.seed, "make_update", step), self.runtime.device)
                self.make_update(
                    self.model.module.progress, PendingUpdate(apply, metrics, closure, self.runtime)
                )
                if metrics.grad_norm is None:  # the task has left out this update
                    metrics.grad_norm = gradient_norm(accumulator.parameters, self.runtime)
            else:
                apply()
        elif in_closure:
            self.bad_steps.fail_within_closure(step, metrics)
        elif self.bad_steps.allows_skipping:
            accumulator.undo_buffer_writes(when=self.bad_steps.should_undo_buffers(True, metrics))

        # Zero the gradients now, so that hooks and validation have their memory.
        if not in_closure:
            self.optimizers.zero_grad()
        return metrics

    def run_pass(
        self,
        forward: Callable[[MicroBatch, Any], TaskOutput],
        accumulator: GradientAccumulator,
        metrics: UpdateMetrics,
        micro_batch: MicroBatch,
        inputs: Any,
    ) -> None:
        """Run the forward and the backward pass of one micro-batch."""
        observer = self.observer
        self.audit.before_forward(micro_batch, inputs)
        observer.before_forward(micro_batch, inputs)
        observer.on_phase("forward")
        output = forward(micro_batch, inputs)
        metrics.passes += output.metrics
        if not self.model.batch_loss:
            self.audit.after_forward()
            self.runtime.batch_norm.end_forward([output.loss])

        observer.on_phase("backward")
        accumulator.backward(output.loss, output.weight)
        if not accumulator.is_last_pass:
            observer.on_phase("data")

    def apply_gradient(
        self, update: Update, batch: LocalBatch, step: int, metrics: UpdateMetrics, in_closure: bool
    ) -> None:
        """Measure and clip the gradient, and step the optimizers unless it is not finite."""
        accumulator, progress = self.accumulators[update], self.model.module.progress
        self.hooks.call("before_update", progress)
        metrics.grad_norm = gradient_norm(accumulator.parameters, self.runtime)
        # `skip` may be a GPU tensor, to avoid a sync.
        skip = self.bad_steps.should_skip(step, update.name, update.parameters, metrics.grad_norm)
        if self.hooks.has("clip_gradients"):
            self.hooks.call("clip_gradients", progress)
        elif self.clip_norm is not None:
            clip_gradients(accumulator.parameters, self.clip_norm, metrics.grad_norm)
        if in_closure:
            if skip:
                self.bad_steps.fail_within_closure(step, metrics)
            return

        for optimizer in update.optimizers_at(step):
            if optimizer.needs_closure and not skip:
                closure = partial(self.closure, update, batch, step)
                optimizer.step_with_closure(step, metrics.loss(self.runtime.ranks), closure)
            else:
                optimizer.step(step, skip)
        if self.bad_steps.allows_skipping:
            accumulator.undo_buffer_writes(when=self.bad_steps.should_undo_buffers(skip, metrics))

    def closure(self, update: Update, batch: LocalBatch, step: int) -> Tensor:
        """Compute the gradient again at the present weights, and return the loss."""
        self.optimizers.zero_grad()
        return self.run_update(update, batch, step, in_closure=True).loss(self.runtime.ranks)

    @contextmanager
    def undone_on_failure(
        self, accumulator: GradientAccumulator, batch: LocalBatch
    ) -> Iterator[None]:
        """Undo the passes so far if one runs out of memory, or a sample cannot be read."""
        inventory, snapshot = self.model.inventory, None
        if inventory.changed_by_forward:
            snapshot = inventory.snapshot(Kind.PARAMETER, inventory.changed_by_forward)
        try:
            with catch_out_of_memory(
                "micro_batch_size", batch.largest_micro_batch, self.reads_batch_once
            ):
                yield
        except (PassOutOfMemory, BadSample):
            self.optimizers.zero_grad()
            accumulator.undo_buffer_writes()
            if snapshot:
                inventory.restore(snapshot)
            raise


class PendingUpdate:
    """What a task's `make_update` gets, once `.grad` holds the gradient of the global batch."""

    def __init__(
        self,
        apply: Callable[[], None],
        metrics: UpdateMetrics,
        recompute: Callable[[], Tensor],
        runtime: Runtime,
    ) -> None:
        self.apply = apply  # clips the gradient and steps the optimizers
        self._unread_metrics: UpdateMetrics | None = metrics
        self._recompute, self._runtime = recompute, runtime

    def closure(self) -> Tensor:
        """Return the loss. Each call after the first computes it and the gradient anew."""
        metrics, self._unread_metrics = self._unread_metrics, None
        if metrics is None:
            with torch.enable_grad():
                return self._recompute()
        self._runtime.wait_for_device()
        return metrics.loss(self._runtime.ranks)
