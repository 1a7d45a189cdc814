"""The `batch` and `outputs` of the training hooks, which are those of the whole global batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from app.adapters.calls import ModuleCalls
from app.core.fingerprints import Fingerprint
from app.core.nested import back_to_gpu, map_tensors, tensors_in, which_are_on_gpu
from app.errors import Refusal


class Part(NamedTuple):
    """What one micro-batch holds, or what `training_step` has returned for it."""

    micro_batch: int
    samples: int
    value: Any


class WholeBatch:
    """Collects a step's micro-batches and their outputs, if a training hook reads them."""

    def __init__(self, calls: ModuleCalls, run: Any) -> None:
        self._run, self._changes_batches = run, calls.changes_batches
        self.is_needed_before_step = calls.is_read("on_train_batch_start", 0)
        self._reads_outputs = calls.is_read("on_train_batch_end", 0)
        self._reads_batch = calls.is_read("on_train_batch_end", 1)
        self._before: list[Part] = []
        self._batches: dict[int, Part] = {}  # by micro-batch, since a closure repeats the passes
        self._outputs: dict[int, Part] = {}
        self._is_cut = False
        self._given_copy: tuple[Any, object] | None = None  # and its fingerprint

    def note_batch(self, batch: Any) -> None:
        """Keep this rank's share of the coming step, which is a `LocalBatch`."""
        self._is_cut = batch.global_micro_batches > 1 or self._run.ranks.size > 1
        self._before = [
            Part(each.index, len(each.samples), inputs)
            for each, inputs in batch
            if not each.is_padding
        ]

    def note_pass(self, progress: Any, batch: Any, returned: Any) -> None:
        index, samples = progress.micro_batch, progress.samples
        if index == 0:  # a step that has run out of memory is cut anew
            self._batches, self._outputs = {}, {}
        if self._reads_batch:
            self._batches[index] = Part(index, samples, batch)
        if self._reads_outputs:
            outputs = {"loss": returned} if isinstance(returned, Tensor) else returned
            self._outputs[index] = Part(index, samples, map_tensors(Tensor.detach, outputs))

    def before_step(self) -> Any:
        """Return the `batch` of `on_train_batch_start`. It is a collective."""
        parts, self._before = self._before, []
        if not self.is_needed_before_step or self._changes_batches:
            return Unavailable("before the hooks for its transfer have run")
        batch = joined(parts, self._run)
        if self._is_cut:
            self._given_copy = batch, Fingerprint(tensors_in(batch), in_full=True)
        return batch

    def after_step(self) -> tuple[Any, Any]:
        """Return the `outputs` and the `batch` of `on_train_batch_end`. It is a collective."""
        outputs, batches = list(self._outputs.values()), list(self._batches.values())
        self._batches, self._outputs = {}, {}
        unread = Unavailable(
            "in a way that cannot be seen in its code, so samerun has not kept them"
        )
        return (
            joined(outputs, self._run) if self._reads_outputs else unread,
            joined(batches, self._run) if self._reads_batch else unread,
        )

    def refuse_lost_changes(self) -> None:
        given, self._given_copy = self._given_copy, None
        if given and given[1] != Fingerprint(tensors_in(given[0]), in_full=True):
            self._run.notices.stop(
                "on_train_batch_start changes its batch, which is only a copy where a batch is cut "
                "into micro-batches. Change it in on_after_batch_transfer or in training_step."
            )


def joined(own: list[Part], run: Any) -> Any:
    """Join the parts of all ranks, as if one pass had given them. It is a collective.

    Rows are concatenated, and a single number is averaged. A lone part is returned as it is.
    """
    if run.ranks.size > 1:
        sent = [(map_tensors(Tensor.cpu, part), which_are_on_gpu(part.value)) for part in own]
        own = [
            part._replace(value=back_to_gpu(part.value, on_gpu, run.device))
            for of_rank in run.ranks.all_gather(sent)
            for part, on_gpu in of_rank
        ]
    parts = sorted((part for part in own if part.value is not None), key=lambda p: p.micro_batch)
    if len(parts) < 2:
        return parts[0].value if parts else None
    return _join([part.value for part in parts], [part.samples for part in parts])


class Unavailable:
    """Stands in for a hook's argument that cannot be given, and raises when it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: Any) -> Any:
        raise Refusal(
            f"a training hook uses its `batch` or `outputs`, {self._reason}. Move that code to "
            "training_step."
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __float__ = __int__ = __bool__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __format__ = _refuse


def _join(values: list[Any], sizes: list[int]) -> Any:
    first = values[0]
    # A single whole number may be a count, whose mean would be wrong.
    is_one_float = isinstance(first, Tensor) and not first.ndim and first.is_floating_point()
    if is_one_float or isinstance(first, float):
        return sum(v * size for v, size in zip(values, sizes, strict=True)) / sum(sizes)
    if isinstance(first, Tensor):
        if all(v.shape == (size, *first.shape[1:]) for v, size in zip(values, sizes, strict=True)):
            return torch.cat(values)
    elif isinstance(first, Mapping):
        if all(value.keys() == first.keys() for value in values):
            return {key: _join([value[key] for value in values], sizes) for key in first}
    elif isinstance(first, list | tuple):
        lengths = list(map(len, values))
        if lengths == sizes and all(isinstance(item, str | int | float) for item in first):
            return [item for value in values for item in value]
        if len(set(lengths)) == 1:
            items = [_join(list(column), sizes) for column in zip(*values, strict=True)]
            return getattr(first, "_make", type(first))(items)
    elif first is None or (isinstance(first, str | bool) and values == [first] * len(values)):
        return first
    return Unavailable(f"whose {type(first).__name__} cannot be joined from the micro-batches")
