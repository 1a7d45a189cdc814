"""Adding up batch norm's statistics over the passes of a step, on this rank and on the others.

Passes meet at each norm layer, in the forward and in the backward pass, and at the end of the
forward pass. Each meeting begins with a check that all have come to the same place, so passes that
have gone different ways stop with a message, and never wait for each other.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from app.core.batch_norm import layers
from app.core.batch_norm.function import meets_in_backward
from app.core.batch_norm.side_by_side import PassState, SideBySide, attributes_of_each_pass
from app.core.distributed.placement import RuntimeOptions
from app.core.distributed.ranks import Ranks
from app.core.gradients.autograd import graph_of
from app.core.gradients.tree_reduce import TreeSum
from app.core.loading.batches import LocalBatch, MicroBatch
from app.errors import Refusal

# FSDP checks its blocks with messages of the same form. Their numbers are below this one.
_FIRST_PLACE = 2**20
_END_OF_FORWARD, _END_OF_PASS = _FIRST_PLACE, _FIRST_PLACE + 1
_REMEDY = (
    "Run the same batch norm layers for every micro-batch, if need be on a tensor with no rows, or "
    "use batch_norm=micro_batch without SyncBatchNorm."
)


class _Message(NamedTuple):
    """What a pass brings to a meeting."""

    place: int
    micro_batch: MicroBatch | None = None
    addend: Tensor | None = None
    checksum: int = 0  # of the layers that the backward pass will reach


class SharedStatistics:
    """Gives batch norm layers the statistics of the whole batch. All ranks make the same calls.

    Without `batch_norm=global`, it only stands in for `SyncBatchNorm` where torch has none.
    """

    def __init__(self, ranks: Ranks, device: torch.device, options: RuntimeOptions) -> None:
        self._ranks, self._device, self._is_exact = ranks, device, options.exact
        self.is_global = options.batch_norm == "global"
        self.layers: list[nn.Module] = []
        self._places = ["the end of the forward pass", "the end of the backward pass"]
        self._side_by_side = SideBySide(device)
        self._batch: LocalBatch | None = None  # set while statistics are shared
        self._micro_batch: MicroBatch | None = None
        self.recorded_sums: list[Tensor] | None = None  # if it is a list, each sum is appended

    def add_layers(self, module: nn.Module, has_process_group: bool) -> None:
        """Take in those of the module's batch norm layers that are to share their statistics."""
        stands_in = has_process_group and self._device.type == "cpu"
        for name, layer in module.named_modules():
            if not isinstance(layer, layers.BatchNorm):
                continue
            if layer in self.layers or layers.is_replaced(layer):  # a copy keeps its number
                continue
            if self.is_global or (stands_in and isinstance(layer, nn.SyncBatchNorm)):
                layers.replace_forward(layer, _FIRST_PLACE + len(self._places))
                self._places += [name, f"the backward pass of {name}"]
                self.layers.append(layer)

    @property
    def is_sharing(self) -> bool:
        """Whether the pass that is under way meets others."""
        return self._batch is not None

    def needs_side_by_side(self, batch: LocalBatch) -> bool:
        """Tell whether this rank has several micro-batches that must meet."""
        has_several = self.is_global and len(batch.micro_batches) > 1
        return has_several and any(layer.training for layer in self.layers)

    @contextmanager
    def shared(self, batch: LocalBatch, micro_batch: MicroBatch | None) -> Iterator[None]:
        """Share the statistics within the block, which runs this micro-batch."""
        is_cut = batch.global_micro_batches > 1 and (self.is_global or self._ranks.size > 1)
        if not (self.layers and is_cut):
            yield
            return
        self._batch, self._micro_batch = batch, micro_batch
        layers.set_adder(lambda place: partial(self._add_up, place))
        try:
            with _backward_on_this_thread():
                yield
        finally:
            self._batch = None
            layers.set_adder(None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the layers to themselves within the block, which sees the whole batch already."""
        layers.set_adder(None)
        try:
            yield
        finally:
            if self.is_sharing:
                layers.set_adder(lambda place: partial(self._add_up, place))

    @contextmanager
    def replayed(self, sums: list[Tensor]) -> Iterator[None]:
        """Give the layers sums that were recorded, so that one pass can be run again by itself."""
        remaining = iter(sums)
        layers.set_adder(lambda _: lambda *_: next(remaining))
        try:
            yield
        finally:
            layers.set_adder(None)

    def run_side_by_side(
        self,
        batch: LocalBatch,
        run_pass: Callable[[MicroBatch, Any], None],
        states: Sequence[PassState],
    ) -> None:
        """Run all this rank's passes side by side, each with its own `states`."""

        def run(micro_batch: MicroBatch, inputs: Any) -> None:
            self._micro_batch = micro_batch
            with _backward_on_this_thread():
                run_pass(micro_batch, inputs)

        passes = [partial(run, micro_batch, inputs) for micro_batch, inputs in batch]
        with self.shared(batch, None):
            own_states = [attributes_of_each_pass(self, "_micro_batch"), *states]
            self._side_by_side.run(passes, self._hold_meeting, own_states)

    def end_forward(self, outputs: list[Tensor]) -> None:
        """Check that all passes have come this far, and that their backward passes will meet."""
        if self.is_sharing:
            reached = sorted(node.add_up.args[0] for node in self.nodes_behind(outputs))
            self._meet(_Message(_END_OF_FORWARD, checksum=zlib.crc32(repr(reached).encode())))

    def nodes_behind(self, outputs: list[Tensor]) -> list[Any]:
        """Return the nodes of the outputs' graph at which other passes add to the gradient."""
        return list(filter(meets_in_backward, graph_of(outputs))) if self.is_sharing else []

    def _add_up(self, place: int, addend: Tensor, is_backward: bool) -> Tensor:
        if self._batch is None:
            raise Refusal(
                f"a backward pass reaches {self._name_of(place)} outside the pass that ran it, and "
                "its statistics belong to that pass. Detach what you keep for a later pass."
            )
        has_several = len(self._batch.micro_batches) > 1
        if self.is_global and has_several and not self._side_by_side.is_running:
            largest = -(-self._batch.global_size // self._ranks.size)
            raise Refusal(
                "under FSDP and in your own loop, batch_norm=global needs one micro-batch a rank, "
                f"and each has {len(self._batch.micro_batches)}. Set "
                f"dataloader.micro_batch_size={largest}, or use more devices. The same limit "
                "applies if a batch norm layer is put in train mode only within the forward pass."
            )
        total: Tensor = self._meet(_Message(place + is_backward, self._micro_batch, addend))
        return total

    def _meet(self, message: _Message) -> Any:
        # Autocast's copies of the weights would pass from one micro-batch to the next, and whether
        # two uses of a weight share a copy affects the rounding of its gradient.
        torch.clear_autocast_cache()
        if self._side_by_side.is_running:
            return self._side_by_side.wait(message)
        return self._hold_meeting([message])

    def _hold_meeting(self, messages: list[_Message | None]) -> Tensor | None:
        """Check that all passes are at one place, and return the sum of what they have brought."""
        own = [message or _Message(_END_OF_PASS) for message in messages]
        places, checksums = [each.place for each in own], [each.checksum for each in own]
        # The maximum of the negated numbers gives their minimum.
        highest, lowest, *checksum_bounds = self._ranks.all_reduce_max(
            [max(places), -min(places), max(checksums), -min(checksums)]
        )
        if highest != -lowest:
            raise Refusal(
                f"some micro-batches have come to {self._name_of(highest)} and others to "
                f"{self._name_of(-lowest)}, so they cannot share batch norm's statistics. {_REMEDY}"
            )
        if sum(checksum_bounds):
            raise Refusal(
                "the loss depends on a batch norm layer in some micro-batches only, so they cannot "
                "share its gradient. Compute every loss from the same layers, and multiply a term "
                "by 0 instead of skipping it."
            )
        return None if own[0].addend is None else self._sum_of(own)

    def _sum_of(self, messages: list[_Message]) -> Tensor:
        assert self._batch and messages[0].addend is not None
        # Under exact=true each micro-batch has a row of its own, so that the ranks add only zeros.
        has_own_rows = self._is_exact and self.is_global
        count = self._batch.global_micro_batches if has_own_rows else 1
        rows = messages[0].addend.new_zeros(count, len(messages[0].addend))
        for _, micro_batch, addend, _ in messages:
            if addend is not None and micro_batch and not micro_batch.is_padding:
                rows[micro_batch.index if has_own_rows else 0] += addend
        if rows.is_cpu:  # this way is quicker for a short message
            rows = torch.from_numpy(self._ranks.all_reduce_sum_async(rows.numpy())())
        else:
            self._ranks.all_reduce_sum_into(rows)
        tree = TreeSum()
        for index, row in enumerate(rows):
            tree.push(index, 1, row)
        total = tree.total()
        if self.recorded_sums is not None:
            self.recorded_sums.append(total)
        return total

    def _name_of(self, place: int) -> str:
        return self._places[place - _FIRST_PLACE] if place >= _FIRST_PLACE else "a block of FSDP"


def _backward_on_this_thread() -> torch.autograd.set_multithreading_enabled:
    """Keep backward passes off autograd's one thread for a GPU, which a waiting pass would hold."""
    return torch.autograd.set_multithreading_enabled(False)
