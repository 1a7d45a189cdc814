"""One optimizer step, on the gradient of the loss over the whole global batch.

Each rank runs a forward and a backward pass for each of its micro-batches. Their gradients are
added up, over the passes and over the ranks, and then every rank makes the same update. With
`train.updates`, all that happens once for each of them.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from app.config.schema import Config
from app.loading.bad_samples import BadSample
from app.loading.batches import LocalBatch
from app.loading.data_loaders import DataLoaders
from app.monitoring.metrics import StepMetrics, UpdateMetrics
from app.monitoring.observer import Observer
from app.runtime.autograd import make_backward_add_zeros
from app.runtime.memory import PassOutOfMemory, pass_may_run_out
from app.training.bad_steps import BadSteps
from app.training.batch_loss import BatchLoss
from app.training.gradients import (
    PairwiseSum,
    RunningSum,
    clip_gradients,
    gradient_norm,
    scale_gradients,
)
from app.training.hooks import Hooks
from app.training.mean_loss import MeanLoss
from app.training.model import WrappedModel
from app.training.progress import Progress
from app.training.updates import Optimizers, Update


class TrainStep:
    def __init__(
        self,
        config: Config,
        loaders: DataLoaders,
        model: WrappedModel,
        optimizers: Optimizers,
        observer: Observer,
    ) -> None:
        self.config, self.loaders, self.observer = config, loaders, observer
        self.model, self.optimizers, self.runtime = model, optimizers, model.runtime
        self.scaler = self.runtime.precision.scaler  # does nothing except in fp16
        self.hooks = Hooks(model.module, self.runtime, config.seed)
        self.loss = BatchLoss(model, observer) if model.batch_loss else MeanLoss(model, observer)
        # A runtime that shards the gradient adds it along the same tree itself.
        summation = PairwiseSum if config.exact and not self.runtime.is_sharded else RunningSum
        self.gradient_sums = {each: summation(self.runtime, each) for each in optimizers.updates}
        self.bad_steps = BadSteps(config.train.max_bad_steps, optimizers, self.runtime)
        first, *later = optimizers.updates
        # A step of one round of passes can be taken back, should it run out of memory.
        self.has_one_round = not (later or first.needs_closure or model.batch_loss)

    def __call__(self, batch: LocalBatch, progress: Progress) -> StepMetrics:
        if not self.has_one_round:
            batch = self.loaders.hold(batch)
        self.optimizers.set_lr(progress)
        self.hooks.before_step(progress)

        made = [self.update(u, batch, progress) for u in self.optimizers.updates_at(progress.step)]
        if any(update.grad_norm is not None for update in made):
            self.scaler.update()

        of_hooks = self.hooks.after_step(progress)
        self.model.ema.update()
        self.observer.on_phase("other")
        return StepMetrics(
            progress.step + 1,
            batch.global_size,
            self.optimizers.lrs(),
            made,
            of_hooks,
            progress.ends_epoch,
            self.runtime,
            self.bad_steps.judge,
        )

    def update(self, update: Update, batch: LocalBatch, progress: Progress) -> UpdateMetrics:
        step = progress.step
        self.model.module.progress = (
            replace(progress, update=update.name) if update.name else progress
        )
        frozen = update.freeze_others()
        metrics, is_bad = self.compute_gradient(update, batch, step)
        # Without a norm, no sample of this batch counts.
        for optimizer in [] if metrics.grad_norm is None else update.optimizers:
            if step % optimizer.every:
                continue
            if optimizer.needs_closure and not is_bad:
                closure = partial(self.recompute_gradient, update, batch, step)
                optimizer.step_with_closure(step, metrics.loss(self.runtime.ranks), closure)
            else:
                optimizer.step(step, skip=is_bad)
        if self.config.train.max_bad_steps:
            self.model.buffers.undo_step(when=self.bad_steps.drops_writes(is_bad, metrics))
        self.optimizers.zero_grad()
        for parameter in frozen:
            parameter.requires_grad_(True)
        return metrics

    def compute_gradient(
        self, update: Update, batch: LocalBatch, step: int
    ) -> tuple[UpdateMetrics, bool | Tensor]:
        """Leaves it in `.grad`, clipped, and says whether it is not finite."""
        observer, buffers = self.observer, self.model.buffers
        gradient_sum = self.gradient_sums[update]
        buffers.begin_step(self.may_drop_buffer_writes(batch))
        undo_writes = self.model.copy_of(self.model.written_parameters.values())
        try:
            with pass_may_run_out(
                "micro_batch_size", batch.largest_micro_batch, self.has_one_round
            ):
                self.accumulate_gradients(batch, gradient_sum)
            observer.after_last_backward()
        except (PassOutOfMemory, BadSample):
            self.optimizers.zero_grad()
            buffers.undo_step()
            undo_writes()
            raise

        observer.on_phase("communication")
        buffers.broadcast()
        # DDP and FSDP have averaged the gradients during backward. exact=true adds them up here.
        gradient_sum.reduce(batch)
        # The passes divided their losses by an estimate of the batch's total loss weight.
        correction = self.loss.correction(gradient_sum.divisor)

        observer.on_phase("optimizer")
        metrics = UpdateMetrics(update.name, update.every, self.loss.passes)
        if correction is None:
            return metrics, True
        parameters = gradient_sum.parameters
        if correction != 1:
            scale_gradients(parameters, correction, self.runtime)
        observer.before_update()
        self.scaler.unscale_(update)  # type: ignore[arg-type]
        metrics.grad_norm = gradient_norm(parameters, self.runtime)
        is_bad = self.bad_steps.should_skip(step, update, metrics.grad_norm)
        if self.config.train.clip_norm is not None:
            clip_gradients(parameters, self.config.train.clip_norm, metrics.grad_norm)
        return metrics, is_bad

    def accumulate_gradients(self, batch: LocalBatch, gradient_sum: RunningSum) -> None:
        observer = self.observer
        self.runtime.begin_gradient(batch.global_micro_batches)
        self.loss.begin(batch)
        for number, (micro_batch, inputs) in enumerate(batch):
            is_first, is_last = number == 0, number == len(batch.micro_batches) - 1
            observer.before_forward(inputs, micro_batch.is_filler)

            with self.runtime.no_sync(gradient_sum.defers_sync(is_last)):
                observer.on_phase("forward")
                # The share follows from a count of samples or tokens, and is 0 for a filler pass.
                loss, loss_share = self.loss.forward(micro_batch, inputs)
                if is_last:
                    self.loss.before_last_backward()
                    observer.before_last_backward()  # where `Alarms` sends its stop flag

                observer.on_phase("backward")
                self.backward(loss, loss_share)

            gradient_sum.add(micro_batch)
            # Only the first micro-batch moves batch norm's statistics. If it counts for nothing,
            # its inputs may be NaN, and then none does.
            self.model.buffers.end_pass(keep_writes=is_first and loss_share > 0, is_last=is_last)
            if not is_last:
                observer.on_phase("data")

    def backward(self, loss: Tensor, loss_share: float) -> None:
        if loss_share != 1:
            loss = loss.float() * loss_share
        if loss_share == 0:
            make_backward_add_zeros(loss)
        else:
            loss = self.bad_steps.propagate_nan(loss)
        self.runtime.backward(self.scaler.scale(loss))

    def recompute_gradient(self, update: Update, batch: LocalBatch, step: int) -> Tensor:
        """The closure of an optimizer such as L-BFGS."""
        self.optimizers.zero_grad()
        metrics, is_bad = self.compute_gradient(update, batch, step)
        if is_bad:
            self.bad_steps.fail_within_closure(step, metrics)
        return metrics.loss(self.runtime.ranks)

    def may_drop_buffer_writes(self, batch: LocalBatch) -> bool:
        """That needs a copy of the buffers, which a plain run's step can do without."""
        has_other_passes = len(batch.micro_batches) > 1 or self.runtime.ranks.size > 1
        may_weigh_nothing = self.loss.task_has_weights is not False
        may_be_undone = self.loaders.auto_sizes or self.config.train.max_bad_steps
        return has_other_passes or may_weigh_nothing or bool(may_be_undone)
