"""Stops a run whose model changes in a way that a resume, or another layout, would not repeat.

Reading all weights takes time and waits for a GPU, so it is done in the first steps, now and then
afterwards, and before anything is scored or saved.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from app.checkpoints.weights import self_sizing_buffers
from app.errors import Failure, Refusal
from app.monitoring.metrics import StepMetrics
from app.monitoring.observer import Observer
from app.runtime.fingerprints import changed, is_audited
from app.training.layers import is_norm, renormed_tables
from app.training.model import WrappedModel
from app.training.unsaved import UnsavedState
from app.training.updates import Optimizers


class Audit(Observer):
    def __init__(self, model: WrappedModel, optimizers: Optimizers) -> None:
        self._model, self._module, self._runtime = model, model.module, model.runtime
        self._parameters = model.parameters
        self._frozen = {n: p for n, p in self._parameters.items() if not p.requires_grad}
        self._unsaved = UnsavedState(model, optimizers)
        self._shapes = self._state_shapes()
        self._steps = 0  # of this attempt
        self._passes = self._most_passes = 0  # of this gradient, and of any
        # In an audited step: the parameters before its first pass, and before its second.
        self._before: list[dict[str, str]] = []

    def on_start(self, step: int) -> None:
        self._step = step
        self._frozen_before = self._model.fingerprints(self._frozen)
        self._buffers_before = self._model.buffers.fingerprints()
        self._written_buffers: list[str] = []
        self._never_finite = set(self._not_finite())

    def before_forward(self, inputs: Any, is_filler: bool) -> None:
        self._passes += 1
        if self._passes <= 2 and is_audited(self._steps + 1):
            self._before.append(self._model.fingerprints(self._parameters))
            self._buffers_before_pass = self._model.buffers.fingerprints()

    def after_forward(self) -> None:
        if self._passes == 1 and self._before:
            now = self._model.buffers.fingerprints()
            self._written_buffers += changed(self._buffers_before_pass, now)

    def after_last_backward(self) -> None:
        self._passes, self._most_passes = 0, max(self._passes, self._most_passes)
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise Refusal(
                    f"{name} was built frozen and has become trainable in step {self._step + 1}, "
                    "but only what is built trainable is trained. Build it trainable, and freeze "
                    "it in the task's before_step(model, progress) until it is needed."
                )
        if self._before:
            now = self._model.fingerprints(self._parameters)
            first, *second = self._before
            # A constraint, such as a clamp, changes nothing when a second pass applies it again.
            self._note_written(changed(first, now), changed(second[0], now) if second else [])
            self._before = []

    def on_step(self, metrics: StepMetrics) -> None:
        self._step, self._steps = metrics.step, self._steps + 1
        if self._steps == 2:
            self._unsaved.check_optimizers()
        if is_audited(self._steps):
            self._check()

    def before_storing(self) -> None:
        self._check()
        if poisoned := [name for name in self._not_finite() if name not in self._never_finite]:
            raise Failure(
                f"error: {poisoned[0]} is not finite after step {self._step}, so nothing more is "
                "stored. Try a lower optimizer.lr, or look at the optimizer's settings."
            )

    def _check(self) -> None:
        for name in changed(self._shapes, self._state_shapes()):
            raise Refusal(
                f"{name} has appeared, gone or changed its shape since the model was built, so it "
                "could be neither kept in step nor resumed. Create it with its final shape in "
                "__init__ or, if it is a cache, make it a buffer with persistent=False."
            )
        for name, parameter in self._module.named_parameters():
            if parameter is not self._parameters[name]:
                raise Refusal(
                    f"{name} has been replaced by a new parameter, which the optimizer does not "
                    "have. Change its values in place instead."
                )
        if not self._module.has_step_methods:  # whose own writes are sound
            self._look_for_writes_since_last_check()
        if self._most_passes > 1 or self._runtime.ranks.size > 1:
            self._model.note_dropped_writes(self._written_buffers)
        self._written_buffers = []
        self._unsaved.check()
        self._compare_ranks()

    def _look_for_writes_since_last_check(self) -> None:
        frozen, buffers = self._model.fingerprints(self._frozen), self._model.buffers.fingerprints()
        written = changed(self._frozen_before, frozen)
        self._note_written(written, written if self._most_passes > 1 else [])
        self._written_buffers += changed(self._buffers_before, buffers)
        self._frozen_before, self._buffers_before = frozen, buffers

    def _note_written(self, names: list[str], by_later_passes: list[str]) -> None:
        """Parameters that the forward pass changes, such as a momentum copy."""
        self._model.written_parameters |= {name: self._parameters[name] for name in names}
        # Each pass renormalises the rows that it looks up, which one pass would do as well.
        for name in sorted(set(by_later_passes) - renormed_tables(self._module).keys()):
            raise Refusal(
                f"the forward pass changes the parameter {name}, and would do so "
                f"{self._most_passes} times a step, once for each micro-batch. Change it in the "
                "task's after_step(model, progress), or keep it in a buffer."
            )

    def _compare_ranks(self) -> None:
        if self._runtime.ranks.size == 1:
            return
        is_sharded = self._runtime.is_sharded_by_rows
        whole = {n: p for n, p in self._parameters.items() if not is_sharded(p)}
        own = self._model.fingerprints(whole)
        if self._module.has_step_methods:  # which write after the buffers have been shared
            own |= self._model.buffers.fingerprints()
        for rank, name in self._differences(own):
            raise Refusal(
                f"{name} differs between rank 0 and rank {rank} after step {self._step}: the task "
                "or the optimizer changes it by what each rank sees. Change it alike on all, write "
                "to a buffer in the forward pass or in batch_loss, or use strategy=none."
            )
        for _, name in self._differences(self._model.attributes.of_the_task()):
            self._runtime.notices.add(
                f"{name} differs between the ranks, so a hook that uses it would follow their "
                "number; batch_loss sees the whole batch, alike on all"
            )

    def _differences(self, own: dict[str, str]) -> list[tuple[int, str]]:
        if self._runtime.ranks.agree([zlib.crc32(repr(own).encode())]):
            return []
        first, *others = self._runtime.ranks.all_gather(own)
        return [(n, name) for n, theirs in enumerate(others, 1) for name in changed(first, theirs)]

    def _state_shapes(self) -> dict[str, str]:
        named = [*self._module.named_parameters(), *self._module.named_buffers()]
        stored = self._module.state_dict().keys() - self_sizing_buffers(self._module)
        return {name: str(tensor.shape) for name, tensor in named if name in stored}

    @torch.no_grad()
    def _not_finite(self) -> list[str]:
        """Of the parameters and the norm layers' statistics. Other buffers may be masks."""
        tensors: dict[str, Tensor] = dict(self._parameters)
        for name, layer in self._module.named_modules():
            tensors |= dict(layer.named_buffers(name)) if is_norm(layer) else {}
        return [n for n, t in tensors.items() if not self._runtime.to_local(t).isfinite().all()]
