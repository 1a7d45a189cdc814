"""Checks of what FSDP assumes of a model and never checks itself.

Ranks that run different blocks exchange the wrong weights, and ranks that use different parameters
add up the wrong gradients, with no error when the sizes happen to agree. A write to a gathered
weight is lost.

These hooks are needed even under `safeguards=off`. They also give zeros to parameters that only
some passes use, and decide when a block's gradients are reduced.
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
from app.core.gradients.sparse import make_gradient_dense
from app.core.nested import tensors_in
from app.errors import Refusal

_REMEDY = (
    "List only blocks without this problem in strategy.blocks=[ClassName], gather the whole model "
    "with strategy.blocks=[], or use strategy=ddp."
)


class BlockOrderCheck:
    """Checks by hooks that all ranks run the same blocks and use the same parameters.

    Create it after `fully_shard`, since its hooks must run before and after FSDP's own.
    """

    def __init__(self, root: nn.Module, blocks: list[nn.Module], runtime: Runtime) -> None:
        self._root, self._parts = root, [*blocks, root]
        self._runtime, self._ranks = runtime, runtime.ranks
        # This is called with the name of each whole parameter that has just got its gradient.
        self.on_gradient: Callable[[str, Tensor], None] | None = None
        self._names = {module: name for name, module in root.named_modules()}
        self._sharded = {n: p for n, p in root.named_parameters() if isinstance(p, DTensor)}
        self._unsharded = set(root.parameters()) - set(self._sharded.values())
        # FSDP keeps one object for each whole parameter, whose memory it frees and fills.
        self._gathered: dict[nn.Module, dict[str, nn.Parameter]] = {}
        self._before_forward: dict[nn.Module, dict[str, Fingerprint]] = {}
        self._passes: Counter[bool] = Counter()  # those in train mode, and those in eval mode
        self._is_audited = self._is_in_forward = self._is_in_hook = False
        # For each pass, the parameters that got a gradient. Only reentrant checkpoints need it.
        self._got_gradient: list[set[str]] = []
        self._hooked: set[str] = set()
        self._has_reentrant = False
        # For each call of a block in this pass, the nodes of its outputs.
        self._calls: dict[nn.Module, list[list[Any]]] = defaultdict(list)
        # The blocks of this pass so far, and those of the last pass, which all ranks agreed on.
        self._order: list[nn.Module] = []
        self._last_order: list[nn.Module] = []
        self._unread: list[Callable[[], list[int]]] = []
        uncompiled: Any = torch.compiler.disable
        for part in self._parts:
            part.register_forward_pre_hook(uncompiled(self._before_gather), prepend=True)
            part.register_forward_pre_hook(uncompiled(self._after_gather))
            part.register_forward_hook(uncompiled(self._before_reshard), prepend=True)

    @contextmanager
    def in_task_hook(self) -> Iterator[None]:
        """Refuse any call of the model or its blocks, while a hook of the task runs."""
        self._is_in_hook = True
        try:
            yield
        finally:
            self._is_in_hook = False

    def end_step(self) -> None:
        """Stop the run if the ranks have used different parameters in a reentrant checkpoint.

        What such a checkpoint has used is known only after its backward pass.
        """
        reached, self._got_gradient = self._got_gradient, []
        if not self._has_reentrant:
            return
        first, *others = self._ranks.all_gather(reached)
        for theirs in others:
            for first_names, their_names in zip(first, theirs, strict=False):
                if differing := first_names ^ their_names:
                    raise Refusal(
                        f"only some ranks use {min(differing)}, within a reentrant checkpoint, so "
                        "FSDP has added up the wrong gradients. Give the checkpoint "
                        "use_reentrant=False."
                    )

    def _note_gradient(self, name: str, parameter: Tensor) -> None:
        make_gradient_dense(name, parameter, "FSDP has no sparse ones", self._runtime.notices)
        if not self._root.training:  # a backward pass in an evaluation, whose gradients are dropped
            return
        self._got_gradient[-1].add(name)
        if self.on_gradient:
            self.on_gradient(name, parameter)

    def _before_gather(self, part: nn.Module, _: Any) -> None:
        """Count a new pass at the root. At a block, check that all ranks are about to run it."""
        if self._is_in_hook:
            raise Refusal(
                f"a hook of the task calls {self._names[part]}, which FSDP can run only within the "
                f"task's forward pass. {_REMEDY}"
            )
        if part is self._root:
            self._passes[part.training] += 1
            self._is_audited = is_audited(self._passes[part.training])
            self._is_in_forward = True
            self._last_order, self._order = self._order, []
            return
        # A rank that repeats the last pass need not wait. It is enough that any rank which does not
        # repeat it stops the run, before it gathers the wrong weights.
        is_expected = self._last_order[len(self._order) : len(self._order) + 1] == [part]
        self._order.append(part)
        if is_expected:
            self._unread.append(self._send(part))
        else:
            self._agree(part)

    def _after_gather(self, part: nn.Module, _: Any) -> None:
        """Hook the part's gathered parameters, and fingerprint them if this pass is audited."""
        if part not in self._gathered:
            named = part.named_parameters(self._names[part])
            self._gathered[part] = {
                n: p for n, p in named if p not in self._unsharded and not isinstance(p, DTensor)
            }
        for name, parameter in self._gathered[part].items():
            if parameter.requires_grad and name not in self._hooked:
                self._hooked.add(name)
                parameter.register_post_accumulate_grad_hook(partial(self._note_gradient, name))
        if self._is_audited:
            self._before_forward[part] = self._fingerprints(part)

    def _fingerprints(self, part: nn.Module) -> dict[str, Fingerprint]:
        return {name: Fingerprint(parameter) for name, parameter in self._gathered[part].items()}

    def _before_reshard(self, part: nn.Module, _: Any, output: Any) -> None:
        """Check that the forward pass has not changed the part's weights, and note its outputs."""
        gathered = self._gathered[part]
        if before := self._before_forward.pop(part, None):
            self._runtime.defer(partial(_refuse_writes, before, self._fingerprints(part)))
        for name, parameter in gathered.items():
            # The next gather would undo a change of `requires_grad`, so copy it to the shard.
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
                f"a gradient penalty does, and FSDP frees that block's weights. {_REMEDY}"
            )

    def _end_forward(self, outputs: list[Tensor]) -> None:
        """Give a zero gradient to each parameter that only other ranks have used."""
        nodes = list(graph_of(outputs)) if self._ranks.size > 1 else []
        leaves = {getattr(node, "variable", None) for node in nodes}
        self._reduce_each_block_once(nodes, leaves)
        if torch.is_grad_enabled():
            self._got_gradient.append(set())
        if any(map(is_reentrant, nodes)):
            self._has_reentrant = True
        owned = [
            (part, name, parameter)
            for part, parameters in self._gathered.items()
            for name, parameter in parameters.items()
        ]
        used = [int(parameter in leaves) for _, _, parameter in owned]
        if self._agree(self._root, zlib.crc32(bytes([self._has_reentrant, *used]))):
            return
        self._has_reentrant = self._ranks.is_true_on_any(self._has_reentrant)
        active = {part for (part, _, _), is_used in zip(owned, used, strict=True) if is_used}
        anywhere = self._ranks.all_reduce_max(used)
        for (part, name, parameter), here, elsewhere in zip(owned, used, anywhere, strict=True):
            if elsewhere and not here:
                if part not in active and part is not self._root:
                    raise Refusal(
                        f"the loss uses {self._names[part]} on some ranks only, and under FSDP all "
                        f"ranks must use the same blocks. {_REMEDY}"
                    )
                parameter.grad = parameter.new_zeros(parameter.shape)
                self._got_gradient[-1].add(name)

    def _reduce_each_block_once(self, nodes: list[Any], leaves: set[Any]) -> None:
        """Make FSDP reduce a block that was called several times only once, at the end.

        By default it reduces after each call's backward, with whichever gradients a rank has by
        then.
        """
        repeated: dict[Any, Any] = {b: calls for b, calls in self._calls.items() if len(calls) > 1}
        self._calls.clear()
        in_graph = set(nodes) if repeated else set()
        for block, calls in repeated.items():
            set_sync = partial(block.set_requires_gradient_sync, recurse=False)
            used_calls = [call for call in calls if not in_graph.isdisjoint(call)]
            if used_calls:
                set_sync(False)
                # The backward pass reaches the first call last.
                for node in in_graph.intersection(used_calls[0]):
                    node.register_prehook(lambda _, set_sync=set_sync: set_sync(True))
                # While its sync is off, FSDP casts only existing gradients to fp32, so create all.
                for parameter in leaves.intersection(self._gathered[block].values()):
                    if parameter.element_size() == 2:
                        parameter.grad = torch.zeros_like(parameter)

    def _agree(self, part: nn.Module, detail: int = 0) -> bool:
        """Refuse unless all ranks are at this part, and say whether they have the same `detail`."""
        unread, self._unread = [*self._unread, self._send(part, detail)], []
        *_, bounds = [wait() for wait in unread]
        highest, lowest = bounds[0], -bounds[1]
        if highest != lowest:
            raise Refusal(
                f"only some ranks run {self._names[self._parts[lowest]]} at this point of a pass, "
                f"and under FSDP all must run the same blocks in the same order. {_REMEDY}"
            )
        return bounds[2] == -bounds[3]

    def _send(self, part: nn.Module, detail: int = 0) -> Callable[[], list[int]]:
        """Tell all ranks where this one is, and return a function that waits for their places."""
        # The maximum of the negated numbers gives their minimum. A rank that is at a global batch
        # norm sends a message of the same form, with a higher number.
        number = self._parts.index(part)
        return self._ranks.all_reduce_max_async(lambda: [number, -number, detail, -detail])


def _refuse_writes(before: dict[str, Fingerprint], after: dict[str, Fingerprint]) -> None:
    if names := changed(before, after):
        raise Refusal(
            f"the forward pass changes the parameter {names[0]}, but under FSDP it changes only a "
            "temporary copy. Make the parameter a buffer, or use strategy=ddp."
        )
