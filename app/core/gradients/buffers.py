"""Keeping buffers, such as batch norm's statistics, independent of which rank runs which pass.

Every pass of a step sees the buffers that the step began with, and only what the step's first
micro-batch writes is kept. Rank 0 runs that one. A module's `extra_state` is treated alike.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from app.core.batch_norm.side_by_side import PassState
from app.core.checkpoint.weights import self_sizing_buffers
from app.core.distributed.ranks import Ranks
from app.errors import Refusal


class BufferSnapshot(NamedTuple):
    tensors: list[Tensor]
    extra_states: list[Any]


def saved_buffers(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Return the owner and the name of each buffer that is in the `state_dict`, by its path.

    The tensor must be looked up anew each time, since a forward pass may assign a new one.
    """
    saved, found = module.state_dict().keys(), {}
    for path, _ in module.named_buffers():
        if path in saved:
            owner, _, name = path.rpartition(".")
            found[path] = module.get_submodule(owner), name
    return found


def has_extra_state(owner: object) -> bool:
    """Tell whether the object is a module that overrides both methods for `extra_state`."""
    methods = ("get_extra_state", "set_extra_state")
    return isinstance(owner, nn.Module) and all(
        getattr(type(owner), name) is not getattr(nn.Module, name) for name in methods
    )


class BufferSync:
    """Saves, restores and broadcasts a module's buffers and extra states around its passes.

    Buffers with `persistent=False` are left alone, like plain attributes.
    """

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self.owners = saved_buffers(module)
        self._self_sizing = self_sizing_buffers(module) & self.owners.keys()
        self._with_extra_state = {n: m for n, m in module.named_modules() if has_extra_state(m)}
        self._at_begin: BufferSnapshot | None = None
        self._after_first_pass: BufferSnapshot | None = None

    def begin(self, takes_a_copy: bool = True) -> None:
        """Mark the state that each following pass starts from. Without a copy, writes all stay."""
        self._at_begin = self._after_first_pass = self.snapshot() if takes_a_copy else None

    def end_pass(self, keeps_writes: bool, is_last: bool) -> None:
        """Set the buffers for the next pass or, after the last one, to the writes that are kept."""
        if keeps_writes and is_last:
            return  # it was the step's only pass
        if keeps_writes:
            self._after_first_pass = self.snapshot()
        self.restore(self._after_first_pass if is_last else self._at_begin)

    def of_each_pass(self) -> PassState:
        """Give each pass that runs side by side with others its own copy of the buffers."""
        # This runs at each batch norm layer, for which `setattr` on a module would be too slow.
        slots = [(owner._buffers, name) for owner, name in self.owners.values()]

        def leave() -> BufferSnapshot:
            tensors: list[Any] = [buffers[name] for buffers, name in slots]
            return BufferSnapshot(tensors, copy.deepcopy(self._extra_states()))

        def enter(own: BufferSnapshot) -> None:
            for (buffers, name), tensor in zip(slots, own.tensors, strict=True):
                buffers[name] = tensor
            self._set_extra_states(own.extra_states)

        return PassState(leave, enter, begin=lambda: enter(copy.deepcopy(self._at_begin)))  # type: ignore[arg-type]

    @torch.no_grad()
    def roll_back(self, when: bool | Tensor = True) -> None:
        """Undo all writes since `begin`. `when` may be a flag on the GPU, which is not awaited."""
        if self._at_begin is None:
            return
        if isinstance(when, Tensor) and not (self._with_extra_state or self._self_sizing):
            for tensor, at_begin in zip(self._tensors(), self._at_begin.tensors, strict=True):
                tensor.copy_(torch.where(when, at_begin, tensor))
        elif when:
            self.restore(self._at_begin)

    def broadcast(self) -> None:
        """Give every rank the buffers and extra states of rank 0."""
        if self._self_sizing and self._ranks.size > 1:  # a rank may have undone its only pass
            tensors = dict(zip(self.owners, self._tensors(), strict=True))
            shapes = self._ranks.broadcast({p: tensors[p].shape for p in self._self_sizing})
            for path, shape in shapes.items():
                tensors[path].resize_(shape)
        if self.owners:
            self._ranks.broadcast_into(self._tensors())
        if self._with_extra_state and self._ranks.size > 1:
            states = self._ranks.broadcast(self._extra_states())
            if not self._ranks.is_main:
                self._set_extra_states(states)

    def values(self) -> dict[str, Any]:
        """Return each buffer and extra state by its key in the `state_dict`."""
        keys = [*self.owners, *(f"{name}._extra_state" for name in self._with_extra_state)]
        return dict(zip(keys, [*self._tensors(), *self._extra_states()], strict=True))

    def snapshot(self) -> BufferSnapshot:
        tensors = [tensor.detach().clone() for tensor in self._tensors()]
        return BufferSnapshot(tensors, copy.deepcopy(self._extra_states()))

    @torch.no_grad()
    def restore(self, snapshot: BufferSnapshot | None) -> None:
        if snapshot is None:
            return
        for path, tensor, held in zip(self.owners, self._tensors(), snapshot.tensors, strict=True):
            if path in self._self_sizing:
                tensor.resize_(held.shape)
            elif getattr(tensor, "shape", None) != held.shape:
                raise Refusal(
                    f"the forward pass changes the shape of the buffer {path}, which then cannot "
                    "be restored. Keep its shape or, if it is a cache, give it persistent=False."
                )
            tensor.copy_(held)
        self._set_extra_states(copy.deepcopy(snapshot.extra_states))

    def _tensors(self) -> list[Tensor]:
        return [getattr(owner, name) for owner, name in self.owners.values()]

    def _extra_states(self) -> list[Any]:
        return [module.get_extra_state() for module in self._with_extra_state.values()]

    def _set_extra_states(self, states: list[Any]) -> None:
        for module, state in zip(self._with_extra_state.values(), states, strict=True):
            module.set_extra_state(state)
