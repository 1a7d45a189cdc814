"""The model and its task, built from the config and set up on this rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from app.checkpoints import weights
from app.checkpoints.stored import Stateful
from app.config.optional_methods import optional_method
from app.errors import Refusal
from app.loading.batches import MicroBatch
from app.loading.data_loaders import DataLoaders
from app.runtime.fingerprints import Fingerprint, changed
from app.runtime.plain import Runtime
from app.runtime.seeding import derive, seed_all
from app.training.attributes import ChangedAttributes
from app.training.buffers import Buffers
from app.training.building import build_module
from app.training.ema import EMA
from app.training.layers import (
    note_layers_that_follow_the_micro_batch,
    refuse_renormed_tables,
    renormed_tables,
)
from app.training.modes import ChangedFlags, in_eval_mode
from app.training.recompute import recompute_blocks
from app.training.task_module import TaskOutput

_CHEAP_TO_COPY_BYTES = 2**28


class WrappedModel:
    """`module` is the plain module, as in DDP. Calls go through the strategy that wraps it."""

    def __init__(self, loaders: DataLoaders, runtime: Runtime) -> None:
        self.runtime, config = runtime, loaders.config
        self.module, self.learned_sizes = build_module(loaders, runtime)
        module = self.module
        if (runtime.placement.world_size > 1 or runtime.is_sharded) and config.trains():
            refuse_renormed_tables(module)
        self.buffers = Buffers(module, runtime)
        module.is_sharded = runtime.is_sharded
        if config.strategy.recompute and config.trains():
            recompute_blocks(module, config, runtime)
        if config.compile:
            module.use_compiler()
        runtime.notices.add(*module.notices())
        self.batch_loss = optional_method(module.task, "batch_loss")
        self._wrapped = runtime.setup(module)
        self.parameters = dict(module.named_parameters())
        self.ema = EMA(config.train.ema, module.model, runtime)
        self._flags = ChangedFlags(module)
        self.attributes = ChangedAttributes(module, runtime)
        self._has_stored_weights = False
        # Those that a forward pass is known to change. `Audit` adds what it sees.
        self.written_parameters = renormed_tables(module)
        # A schedule-free optimizer puts in the weights that are scored.
        self.optimizer_eval_mode: Callable[[], AbstractContextManager[None]] = nullcontext
        runtime.precision.accommodate(module)
        if runtime.ranks.size > 1 and not config.pins_micro_batch() and config.mode == "train":
            note_layers_that_follow_the_micro_batch(module, runtime.notices)

    def forward(self, micro_batch: MicroBatch, inputs: Any) -> tuple[TaskOutput, float]:
        """One forward pass, and its weight: how much it counts in means."""
        output: TaskOutput = self.call(
            micro_batch.seed, self.module.output_for, inputs, micro_batch
        )
        if micro_batch.is_filler:
            return output, 0
        return output, len(micro_batch.samples) if output.weight is None else output.weight

    def call(self, seed: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """A function that uses the weights, as a forward pass of the strategy."""
        self.seed(seed)
        with self.runtime.precision.autocast():
            return self._wrapped(partial(function, *arguments))

    def seed(self, seed: int) -> None:
        """Each update of a step has draws of its own."""
        update = self.module.progress.update
        seed_all(seed if update is None else derive(seed, update), self.runtime.device)

    @contextmanager
    def eval_mode(self, averaged: bool = True) -> Iterator[None]:
        """The model as it is validated, which leaves no trace."""
        buffers = self.buffers.begin_scoring()
        try:
            with (
                torch.no_grad(),
                self._scored_weights(averaged),
                self._keeping_parameters(),
                self.attributes.kept(),
                in_eval_mode(self.module),
            ):
                yield
        finally:
            self.buffers.restore(buffers)

    @contextmanager
    def with_stored_weights(self, path: Path) -> Iterator[None]:
        """Within, the model has the weights of a file that rank 0 has written."""
        self.runtime.ranks.barrier()
        self.runtime.reshard()
        put_back = self.copy_of(self.module.model.parameters(), on_host=True)
        buffers = self.buffers.snapshot()
        self.stateful_parts()["model"].load_state_dict(weights.read(path))
        self._has_stored_weights = True
        try:
            yield
        finally:
            self._has_stored_weights = False
            self.runtime.reshard()
            put_back()
            self.buffers.restore(buffers)

    def copy_of(self, parameters: Iterable[Tensor], on_host: bool = False) -> Callable[[], None]:
        """Returns what puts the values back."""
        local, device = self.runtime.to_local, "cpu" if on_host else self.runtime.device
        held = {p: local(p.detach()).to(device, copy=True) for p in parameters}

        def put_back() -> None:
            for parameter, value in held.items():
                local(parameter.detach()).copy_(value)

        return put_back

    def fingerprints(self, parameters: dict[str, nn.Parameter]) -> dict[str, Fingerprint]:
        """Of this rank's part of each."""
        return {name: Fingerprint(self.runtime.to_local(p)) for name, p in parameters.items()}

    def note_dropped_writes(self, names: list[str]) -> None:
        for name in names:
            self.runtime.notices.add(
                f"{name} keeps only what the first micro-batch of each step writes to it; what "
                "later micro-batches, other ranks and validation write is dropped"
            )

    def call_in_eval_mode(self, function: Callable[[nn.Module], Any]) -> Any:
        with self.eval_mode(), self.runtime.precision.autocast():
            return self._wrapped(partial(function, self.module.model))

    def save_weights(self, path: Path | None) -> str:
        """The user's model as it is validated. Returns its hash, which needs no `path`."""
        with self._scored_weights():
            gathered = weights.gather(self.module.model, self.runtime)
            if path and self.runtime.ranks.is_main:
                weights.write(path, gathered)
            return weights.sha256(gathered)

    def note_changes_at_start(self) -> None:
        self._flags.note_changes_at_start()
        self.attributes.note_changes_at_start()

    def stateful_parts(self) -> dict[str, Stateful]:
        modules = self.module.named_children()  # "model", and "task" if that is a module
        parts: dict[str, Stateful] = {
            name: weights.ModuleState(module, self.runtime) for name, module in modules
        }
        parts |= {"average": self.ema, "flags": self._flags, "attributes": self.attributes}
        task: Any = self.module.task
        return parts | ({"task_state": task} if self.module.saves_task_state() else {})

    @contextmanager
    def _scored_weights(self, averaged: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            if averaged and not self._has_stored_weights:  # which are averages already
                stack.enter_context(self.optimizer_eval_mode())
                stack.enter_context(self.ema.applied())
            yield
        self.runtime.reshard()

    @contextmanager
    def _keeping_parameters(self) -> Iterator[None]:
        """Undo what eval mode writes to them. Of a large model, only the likely ones are copied."""
        sizes = [self.runtime.to_local(p).nbytes for p in self.parameters.values()]
        is_small = sum(sizes) < _CHEAP_TO_COPY_BYTES
        at_risk = list((self.parameters if is_small else self.written_parameters).values())
        for module in [] if is_small else self.module.modules():
            if type(module).train is not nn.Module.train:  # as LoRA's, which merges weights
                at_risk += module.parameters(recurse=False)
        before = {} if is_small else self.fingerprints(self.parameters)
        put_back = self.copy_of(at_risk)
        try:
            yield
        finally:
            put_back()
        if before and self.runtime.config.trains():
            for name in changed(before, self.fingerprints(self.parameters)):
                raise Refusal(
                    f"the parameter {name} changes in eval mode, so the result would follow how "
                    "often the run validates. Change it in the task's after_step(model, progress)."
                )
