"""Buffers, such as batch norm's statistics, made independent of who runs which pass.

Every pass of a step sees the buffers that the step began with, and only what the step's first
micro-batch writes is kept. Rank 0 runs that one. A module's `extra_state` is treated alike.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from app.errors import Refusal
from app.runtime.fingerprints import Fingerprint
from app.runtime.plain import Runtime
from app.training.layers import has_extra_state, is_norm


class Snapshot(NamedTuple):
    tensors: list[Tensor]
    extra_states: list[Any]


class Buffers:
    """Those in the `state_dict`. The others are taken for constants and caches."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self._runtime = runtime
        stored = module.state_dict().keys()
        paths = {name: name.rpartition(".") for name, _ in module.named_buffers() if name in stored}
        # Looked up anew each time, since a forward pass may assign a new tensor.
        self._slots = {
            n: (module.get_submodule(owner), key) for n, (owner, _, key) in paths.items()
        }
        self._with_extra_state = {n: m for n, m in module.named_modules() if has_extra_state(m)}
        self._initial: Snapshot | None = None
        self._kept: Snapshot | None = None

    def begin_step(self, may_drop_writes: bool) -> None:
        """Before the passes of a gradient."""
        self._initial = self._kept = self.snapshot() if may_drop_writes else None

    def begin_scoring(self) -> Snapshot:
        """Each pass that follows sees the buffers as they are now."""
        self._initial = self._kept = snapshot = self.snapshot()
        return snapshot

    def end_pass(self, keep_writes: bool, is_last: bool) -> None:
        if keep_writes and is_last:
            return  # the step's only pass
        if keep_writes:
            self._kept = self.snapshot()
        self.restore(self._kept if is_last else self._initial)

    @torch.no_grad()
    def undo_step(self, when: bool | Tensor = True) -> None:
        """`when` may be a flag on the GPU, for which this then does not wait."""
        if isinstance(when, Tensor) and self._initial and not self._with_extra_state:
            for tensor, initial in zip(self._tensors(), self._initial.tensors, strict=True):
                tensor.copy_(torch.where(when, initial, tensor))
        elif self._initial and when:
            self.restore(self._initial)

    def broadcast(self) -> None:
        ranks = self._runtime.ranks
        if self._slots:
            ranks.broadcast_into(self._tensors())
        if self._with_extra_state and ranks.size > 1:
            states = ranks.broadcast(self._extra_states())
            if not ranks.is_main:
                self._set_extra_states(states)

    def snapshot(self) -> Snapshot:
        tensors = [tensor.detach().clone() for tensor in self._tensors()]
        return Snapshot(tensors, copy.deepcopy(self._extra_states()))

    @torch.no_grad()
    def restore(self, snapshot: Snapshot | None) -> None:
        if snapshot is None:
            return
        for name, tensor, held in zip(self._slots, self._tensors(), snapshot.tensors, strict=True):
            if getattr(tensor, "shape", None) != held.shape:
                raise Refusal(
                    f"the forward pass changes the shape of the buffer {name}, which then cannot "
                    "be restored. Keep its shape or, if it is a cache, give it persistent=False."
                )
            tensor.copy_(held)
        self._set_extra_states(copy.deepcopy(snapshot.extra_states))

    def fingerprints(self) -> dict[str, Fingerprint]:
        """Of all but norm layers' statistics, for which dropping writes is the usual thing."""
        values = {n: getattr(*slot) for n, slot in self._slots.items() if not is_norm(slot[0])}
        names = [f"{name}._extra_state" for name in self._with_extra_state]
        values |= dict(zip(names, self._extra_states(), strict=True))
        return {name: Fingerprint(value) for name, value in values.items()}

    def _tensors(self) -> list[Tensor]:
        return [getattr(owner, name) for owner, name in self._slots.values()]

    def _extra_states(self) -> list[Any]:
        return [module.get_extra_state() for module in self._with_extra_state.values()]

    def _set_extra_states(self, states: list[Any]) -> None:
        for module, state in zip(self._with_extra_state.values(), states, strict=True):
            module.set_extra_state(state)
