"""Stops a run whose model changes in a way that a resume, or another layout, would not repeat.

Reading all weights takes time, so it is done in the first steps, now and then afterwards, and
before anything is scored or saved. Such a step waits for a GPU once, at its end: fingerprints are
taken as the step goes, and comparing them is deferred until then.
"""

import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.checkpoints.weights import self_sizing_buffers
from app.errors import Failure, Refusal
from app.monitoring.metrics import StepMetrics
from app.monitoring.observer import Observer
from app.runtime.fingerprints import Fingerprint, changed, is_audited
from app.training.layers import is_norm, renormed_tables
from app.training.model import WrappedModel
from app.training.unsaved import UnsavedState
from app.training.updates import Optimizers

Fingerprints = dict[str, Fingerprint]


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
        self._before: list[Fingerprints] = []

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
            self._runtime.defer(partial(self._note_buffers, self._buffers_before_pass, now))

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
            # A constraint, such as a clamp, changes nothing when a second pass applies it again.
            before_second_pass = self._before[1] if len(self._before) > 1 else now
            self._runtime.defer(
                partial(self._note_writes, self._before[0], before_second_pass, now)
            )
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
        self._unsaved.check()
        if self._runtime.ranks.size > 1:
            of_task = self._model.attributes.of_the_task()
            self._runtime.defer(partial(self._compare_ranks, self._replicated_state(), of_task))
        self._runtime.synchronize()
        if self._most_passes > 1 or self._runtime.ranks.size > 1:
            self._model.note_dropped_writes(self._written_buffers)
        self._written_buffers = []

    def _look_for_writes_since_last_check(self) -> None:
        frozen, buffers = self._model.fingerprints(self._frozen), self._model.buffers.fingerprints()
        before_later_passes = self._frozen_before if self._most_passes > 1 else frozen
        defer = self._runtime.defer
        defer(partial(self._note_writes, self._frozen_before, before_later_passes, frozen))
        defer(partial(self._note_buffers, self._buffers_before, buffers))
        self._frozen_before, self._buffers_before = frozen, buffers

    def _note_buffers(self, before: Fingerprints, after: Fingerprints) -> None:
        self._written_buffers += changed(before, after)

    def _note_writes(
        self, before: Fingerprints, before_later_passes: Fingerprints, after: Fingerprints
    ) -> None:
        """Note the parameters that the forward pass changes, such as a momentum copy."""
        self._model.written_parameters |= {n: self._parameters[n] for n in changed(before, after)}
        by_later_passes = changed(before_later_passes, after)
        # Each pass renormalises the rows that it looks up, which one pass would do as well.
        for name in sorted(set(by_later_passes) - renormed_tables(self._module).keys()):
            raise Refusal(
                f"the forward pass changes the parameter {name}, and would do so "
                f"{self._most_passes} times a step, once for each micro-batch. Change it in the "
                "task's after_step(model, progress), or keep it in a buffer."
            )

    def _replicated_state(self) -> Fingerprints:
        """Take fingerprints of what every rank must hold alike."""
        is_sharded = self._runtime.is_sharded_by_rows
        whole = {n: p for n, p in self._parameters.items() if not is_sharded(p)}
        own = self._model.fingerprints(whole)
        if self._module.has_step_methods:  # which write after the buffers have been shared
            own |= self._model.buffers.fingerprints()
        return own

    def _compare_ranks(self, replicated: Fingerprints, of_task: Fingerprints) -> None:
        for rank, name in self._differences(replicated):
            raise Refusal(
                f"{name} differs between rank 0 and rank {rank} after step {self._step}: the task "
                "or the optimizer changes it by what each rank sees. Change it alike on all, write "
                "to a buffer in the forward pass or in batch_loss, or use strategy=none."
            )
        for _, name in self._differences(of_task):
            self._runtime.notices.add(
                f"{name} differs between the ranks, so a hook that uses it would follow their "
                "number; batch_loss sees the whole batch, alike on all"
            )

    def _differences(self, fingerprints: Fingerprints) -> list[tuple[int, str]]:
        own = {name: repr(fingerprint) for name, fingerprint in fingerprints.items()}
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
        are_finite = torch.stack(
            [self._runtime.to_local(tensor).isfinite().all() for tensor in tensors.values()]
        )
        return [name for name, ok in zip(tensors, are_finite.tolist(), strict=True) if not ok]
