"""The model and its task, built from the config and set up on this rank."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from app.core.checkpoint import weights
from app.core.checkpoint.stored import Stateful
from app.core.distributed.base import Runtime
from app.core.gradients.buffers import BufferSync
from app.core.loading.batches import MicroBatch
from app.core.nested import map_tensors
from app.core.optional_methods import optional_method
from app.core.seeding import derive
from app.core.system.memory import is_out_of_memory
from app.errors import Refusal
from app.runs.monitoring.trackers import Trackers
from app.safeguards.carried import CarriedState
from app.safeguards.inventory import BUFFERS, Inventory, Kind
from app.safeguards.policy import undoing_evaluation
from app.training.data.data_loaders import DataLoaders
from app.training.model.attributes import ChangedAttributes, ChangedFlags, TaskAtBest
from app.training.model.building import build_module
from app.training.model.ema import EMA
from app.training.model.evaluation_gradients import isolated_gradients
from app.training.model.layers import note_batch_dependent_layers, refuse_max_norm_embeddings
from app.training.model.modes import in_eval_mode
from app.training.model.recompute import recompute_blocks
from app.training.model.task_module import TaskOutput, loss_or_sum


class WrappedModel:
    """The model and its task under the run's strategy.

    As in DDP, `module` is the unwrapped module. `forward` and `call` go through the strategy.
    """

    def __init__(
        self,
        loaders: DataLoaders,
        runtime: Runtime,
        folder: Path | None = None,
        trackers: Trackers | None = None,
    ) -> None:
        """Build and wrap the model. A trial has no `folder`, and only mode=train has `trackers`."""
        self.runtime, self.trackers, config = runtime, trackers, loaders.config
        self.module, self.learned_sizes = build_module(loaders, runtime, folder, trackers)
        module = self.module
        if config.trains() or config.resume:  # a run's stored weights have the widened type
            runtime.precision.widen_float16_weights(module, config.trains())
        if config.trains() and not runtime.keeps_forward_writes:
            refuse_max_norm_embeddings(module, runtime.notices)
        self.buffers = BufferSync(module, runtime.ranks)
        module.needs_real_backward = runtime.needs_backward_after_forward
        runtime.share_batch_norm(module)
        if config.strategy.recompute and config.trains():
            recompute_blocks(module, config, runtime)
        if config.compile:
            module.use_compiler(runtime.notices)
        runtime.notices.add(*module.notices())
        self.batch_loss = optional_method(module.task, "batch_loss")
        self._wrapped = runtime.setup(module)
        self.inventory = Inventory(
            module,
            module.task,
            self.buffers,
            runtime,
            has_hooks=module.has_hooks,
            task_saves_itself=module.saves_task_state(),
        )
        self.carried = CarriedState(self.inventory, getattr(module.task, "has_load_hook", False))
        self.ema = EMA(config.train.ema, module.model, runtime)
        self._flags = ChangedFlags(module)
        self._attributes = ChangedAttributes(self.inventory)
        self.task_at_best = TaskAtBest(self.stateful_parts().get("task"), self._attributes, runtime)
        self._has_stored_weights = False
        # A schedule-free optimizer uses this to swap in the weights that are scored.
        self.optimizer_eval_mode: Callable[[], AbstractContextManager[None]] = nullcontext
        runtime.precision.work_around_autocast(module)
        if config.mode == "train":
            is_manual = optional_method(module.task, "take_manual_update") is not None
            note_batch_dependent_layers(module, loaders.effective_config(), runtime, is_manual)

    def forward(self, micro_batch: MicroBatch, inputs: Any) -> TaskOutput:
        """Run the task on one micro-batch, seeded and under autocast."""
        with self.runtime.seeded_autocast(self.seed_for_update(micro_batch.seed)):
            output: TaskOutput = self._wrapped(partial(self.module.run_task, inputs, micro_batch))
        return output

    def call(self, seed: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run any other function that uses the weights, as a forward pass of the strategy."""
        with self.runtime.seeded_autocast(self.seed_for_update(seed)):
            return self._wrapped(partial(function, *arguments))

    def trial_pass(
        self,
        micro_batch: MicroBatch,
        inputs: Any,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Any:
        """Run the task for a safeguard, as on padding, and return its result without a graph.

        The result is None if the task raises an error, since a trial may give it what no step
        would. The caller must undo what the pass writes.
        """
        padding, results = replace(micro_batch, is_padding=True), []
        # The task may run a backward pass of its own, and may keep gradients between steps.
        gradients = {parameter: parameter.grad for parameter in self.inventory.parameters.values()}
        for parameter in gradients:
            parameter.grad = None

        def run() -> None:
            try:
                with context(), self.inventory.hiding_iterators():
                    returned = self.module.call_task(map_tensors(torch.clone, inputs), padding)
                results.append(map_tensors(Tensor.detach, returned))
            except Exception as error:
                # After these, the other ranks would wait for this one within their pass.
                is_own = isinstance(error, Refusal) or is_out_of_memory(error)
                if is_own and self.runtime.shard_count > 1:
                    raise

        # Compiling for a trial would take time, and could change the kernels of later steps.
        eager = torch.compiler.set_stance("force_eager")
        with self.runtime.no_sync(True), eager, warnings.catch_warnings(action="ignore"):
            self.call(micro_batch.seed, run)
        self.runtime.reshard()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return results[0] if results else None

    def trial_loss(
        self, updates: list[str | None], micro_batch: MicroBatch, inputs: Any
    ) -> Tensor | None:
        """Run a training pass again for each update, and return their losses, or None on an error.

        For a task with `batch_loss`, the sum of its outputs stands for the loss.
        """
        progress, losses = self.module.progress, []
        for update in updates:
            self.module.progress = replace(progress, split="train", update=update)
            with torch.set_grad_enabled(not self.runtime.needs_backward_after_forward):
                returned = self.trial_pass(micro_batch, inputs)
            if (loss := loss_or_sum(returned)) is not None:
                losses.append(loss.to(self.runtime.device))
        self.module.progress = progress
        return torch.stack(losses) if len(losses) == len(updates) else None

    def seed_for_update(self, seed: int) -> int:
        """Return the seed to use now. Each of `train.updates` gets random numbers of its own."""
        update = self.module.progress.update
        return seed if update is None else derive(seed, update)

    @contextmanager
    def eval_mode(self, averaged: bool = True) -> Iterator[None]:
        """Set the model up as for validation, and afterwards undo what the block wrote to it.

        The block runs in eval mode, without gradients. If `averaged`, the model has the weights of
        the EMA or of a schedule-free optimizer.
        """
        self.buffers.begin()
        with (
            isolated_gradients(self.module, self.inventory.parameters.values()),
            self._scored_weights(averaged),
            undoing_evaluation(self.inventory),
            in_eval_mode(self.module),
        ):
            yield

    @contextmanager
    def with_best_weights(self, path: Path) -> Iterator[None]:
        """Go back to the best step within the block. Rank 0 has written its weights to `path`."""
        self.runtime.ranks.barrier()
        self.runtime.reshard()
        names = [name for name in self.inventory.parameters if name.startswith("model.")]
        snapshot = self.inventory.snapshot(Kind.PARAMETER | BUFFERS, names, on_host=True)
        self.stateful_parts()["model"].load_state_dict(weights.read(path))
        last = self.task_at_best.current_state()
        self.task_at_best.apply(self.task_at_best.state_dict())
        self._has_stored_weights = True
        try:
            yield
        finally:
            self._has_stored_weights = False
            self.runtime.reshard()
            self.task_at_best.apply(last)
            self.inventory.restore(snapshot)

    def call_in_eval_mode(self, function: Callable[[nn.Module], Any]) -> Any:
        """Call a function with the user's model, set up as for validation."""
        with self.eval_mode(), self.runtime.precision.autocast():
            return self._wrapped(partial(function, self.module.model))

    def save_weights(self, path: Path | None) -> str:
        """Write the weights that validation uses, unless `path` is None, and return their hash.

        It is a collective.
        """
        with self._scored_weights():
            gathered = weights.gather(self.module.model, self.runtime)
            if path and self.runtime.ranks.is_main:
                weights.write(path, gathered)
            return weights.sha256(gathered)

    def note_changes_at_start(self) -> None:
        """Mark the flags and attributes that have changed so far as always to be saved."""
        self._flags.note_changes_at_start()
        self._attributes.note_changes_at_start()
        self.carried.mark_start()

    def stateful_parts(self) -> dict[str, Stateful]:
        """Return the parts of the model and the task that a checkpoint holds, by name."""
        modules = self.module.named_children()  # "model", and "task" if that is a module
        parts: dict[str, Stateful] = {
            name: weights.ModuleState(module, self.runtime) for name, module in modules
        }
        parts |= {"average": self.ema, "flags": self._flags}
        parts |= {"carried": self.carried, "attributes": self._attributes}
        task: Any = self.module.task
        return parts | ({"task_state": task} if self.module.saves_task_state() else {})

    @contextmanager
    def _scored_weights(self, averaged: bool = True) -> Iterator[None]:
        """Swap in the averaged weights, if there are any, within the block."""
        with ExitStack() as stack:
            if averaged and not self._has_stored_weights:  # stored ones are averages already
                stack.enter_context(self.optimizer_eval_mode())
                stack.enter_context(self.ema.applied())
            yield
        self.runtime.reshard()
