"""What FSDP assumes of a model and never checks.

Ranks that run different blocks exchange the wrong weights, and ranks that use different parameters
add up the wrong gradients, with no error when the sizes happen to agree. A write to a gathered
weight is lost.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from app.core.distributed.base import Runtime
from app.core.fingerprints import Fingerprint, changed, is_audited
from app.core.gradients.autograd import graph_of, is_reentrant
from app.core.nested import tensors_in
from app.errors import Refusal

_WAY_OUT = (
    "Name only the blocks that allow this in strategy.blocks=[ClassName], gather the whole model "
    "with strategy.blocks=[], or use strategy=ddp."
)


class BlockOrderCheck:
    """Hooks on a module and its blocks, after `fully_shard`."""

    def __init__(self, root: nn.Module, blocks: list[nn.Module], runtime: Runtime) -> None:
        self._root, self._parts = root, [*blocks, root]
        self._runtime, self._ranks = runtime, runtime.ranks
        # This is called with the name of each whole parameter that has just got its gradient.
        self.on_gradient: Callable[[str, Tensor], None] | None = None
        self._names = {module: name for name, module in root.named_modules()}
        self._sharded = dict(root.named_parameters())
        # FSDP keeps one object for each whole parameter, whose memory it frees and fills.
        self._gathered: dict[nn.Module, dict[str, nn.Parameter]] = {}
        self._before: dict[nn.Module, dict[str, Fingerprint]] = {}
        self._passes: Counter[bool] = Counter()  # those in train mode, and those in eval mode
        self._is_audited = self._is_in_forward = self._is_in_hook = False
        # Under reentrant checkpointing: for each pass, the parameters that got a gradient.
        self._reached: list[set[str]] = []
        self._hooked: set[str] = set()
        self._is_watching_backward = False
        # For each call of a block in this pass, the nodes of its outputs.
        self._calls: dict[nn.Module, list[list[Any]]] = defaultdict(list)
        uncompiled: Any = torch.compiler.disable
        for part in self._parts:
            part.register_forward_pre_hook(uncompiled(self._before_gather), prepend=True)
            part.register_forward_pre_hook(uncompiled(self._after_gather))
            part.register_forward_hook(uncompiled(self._before_reshard), prepend=True)

    @contextmanager
    def outside_passes(self) -> Iterator[None]:
        self._is_in_hook = True
        yield
        self._is_in_hook = False

    def end_step(self) -> None:
        """What a reentrant checkpoint has used is known only after its backward pass."""
        reached, self._reached = self._reached, []
        if self._is_watching_backward:
            first, *others = self._ranks.all_gather(reached)
            for theirs in others:
                for name in sorted(set().union(*map(set.__xor__, first, theirs))):
                    raise Refusal(
                        f"only some ranks use {name}, within a reentrant checkpoint, so FSDP has "
                        "added up the wrong gradients. Give the checkpoint use_reentrant=False."
                    )

    def _note_gradient(self, name: str, parameter: Tensor) -> None:
        self._reached[-1].add(name)
        if self.on_gradient:
            self.on_gradient(name, parameter)

    def _before_gather(self, part: nn.Module, _: Any) -> None:
        if self._is_in_hook:
            raise Refusal(
                f"a hook of the task calls {self._names[part]}, which FSDP can run only within a "
                f"pass. {_WAY_OUT}"
            )
        if part is self._root:
            self._passes[part.training] += 1
            self._is_audited = is_audited(self._passes[part.training])
            self._is_in_forward = True
        else:
            self._agree(part)

    def _after_gather(self, part: nn.Module, _: Any) -> None:
        if part not in self._gathered:
            named = part.named_parameters(self._names[part])
            self._gathered[part] = {n: p for n, p in named if p.ndim and not isinstance(p, DTensor)}
        for name, parameter in self._gathered[part].items():
            if parameter.requires_grad and name not in self._hooked:
                self._hooked.add(name)
                parameter.register_post_accumulate_grad_hook(partial(self._note_gradient, name))
        if self._is_audited:
            self._before[part] = self._fingerprints(part)

    def _fingerprints(self, part: nn.Module) -> dict[str, Fingerprint]:
        return {name: Fingerprint(parameter) for name, parameter in self._gathered[part].items()}

    def _before_reshard(self, part: nn.Module, _: Any, output: Any) -> None:
        gathered = self._gathered[part]
        if before := self._before.pop(part, None):
            self._runtime.defer(partial(_refuse_writes, before, self._fingerprints(part)))
        for name, parameter in gathered.items():
            # The next gather would undo a change of this.
            if name in self._sharded:
                self._sharded[name].requires_grad = parameter.requires_grad
        if part is self._root:
            self._is_in_forward = False
            self._end_forward(tensors_in(output) if torch.is_grad_enabled() else [])
        elif gathered:
            outputs = [tensor for tensor in tensors_in(output) if tensor.grad_fn]
            for tensor in outputs:
                tensor.register_hook(partial(self._refuse_second_derivative, part))
            if self._is_in_forward:
                self._calls[part].append([tensor.grad_fn for tensor in outputs])

    def _refuse_second_derivative(self, block: nn.Module, _: Tensor) -> None:
        # A backward pass has gradients enabled only with create_graph=True.
        if self._is_in_forward and torch.is_grad_enabled():
            raise Refusal(
                f"the task differentiates through {self._names[block]} with create_graph=True, as "
                f"a gradient penalty does, and FSDP frees that block's weights. {_WAY_OUT}"
            )

    def _end_forward(self, outputs: list[Tensor]) -> None:
        """Give a zero gradient to each parameter that only other ranks have used."""
        nodes = list(graph_of(outputs)) if self._ranks.size > 1 else []
        leaves = {getattr(node, "variable", None) for node in nodes}
        self._reduce_each_block_once(nodes, leaves)
        if torch.is_grad_enabled():
            self._reached.append(set())
        if any(map(is_reentrant, nodes)):
            self._is_watching_backward = True
        owned = [(part, *named) for part, own in self._gathered.items() for named in own.items()]
        used = [int(parameter in leaves) for _, _, parameter in owned]
        if self._agree(self._root, zlib.crc32(bytes([self._is_watching_backward, *used]))):
            return
        self._is_watching_backward = bool(
            self._ranks.all_reduce_max([self._is_watching_backward])[0]
        )
        active = {part for (part, _, _), is_used in zip(owned, used, strict=True) if is_used}
        anywhere = self._ranks.all_reduce_max(used)
        for (part, name, parameter), here, elsewhere in zip(owned, used, anywhere, strict=True):
            if elsewhere and not here:
                if part not in active and part is not self._root:
                    raise Refusal(
                        f"the loss uses {self._names[part]} on some ranks only, and under FSDP "
                        f"all must use the same blocks. {_WAY_OUT}"
                    )
                parameter.grad = parameter.new_zeros(parameter.shape)
                self._reached[-1].add(name)

    def _reduce_each_block_once(self, nodes: list[Any], leaves: set[Any]) -> None:
        """FSDP would do so after each of its calls, with whichever gradients a rank has by then."""
        repeated: dict[Any, Any] = {b: calls for b, calls in self._calls.items() if len(calls) > 1}
        self._calls.clear()
        in_graph = set(nodes) if repeated else set()
        for block, calls in repeated.items():
            syncs = partial(block.set_requires_gradient_sync, recurse=False)
            if first := next(filter(None, map(in_graph.intersection, calls)), None):
                syncs(False)
                for node in first:  # which backward reaches last
                    node.register_prehook(lambda _, syncs=syncs: syncs(True))
                # Meanwhile FSDP widens those half-precision gradients that exist, and no others.
                for parameter in leaves.intersection(self._gathered[block].values()):
                    if parameter.element_size() == 2:
                        parameter.grad = torch.zeros_like(parameter)

    def _agree(self, part: nn.Module, detail: int = 0) -> bool:
        """Refuse unless all ranks are at this part, and say whether they have the same `detail`."""
        number = self._parts.index(part)
        highest, lowest, most, least = self._ranks.all_reduce_max(
            [number, -number, detail, -detail]
        )
        if highest != -lowest:
            raise Refusal(
                f"only some ranks run {self._names[self._parts[-lowest]]} at this point of a pass, "
                f"and under FSDP all must run the same blocks in the same order. {_WAY_OUT}"
            )
        return most == -least


def _refuse_writes(before: dict[str, Fingerprint], after: dict[str, Fingerprint]) -> None:
    if names := changed(before, after):
        raise Refusal(
            f"the forward pass changes the parameter {names[0]}, and FSDP would lose that with its "
            "gathered copy. Make it a buffer, or use strategy=ddp."
        )
