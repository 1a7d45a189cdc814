"""State with a row for each sample, which the same row of the next step's batch gets."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from app.core.distributed.ranks import Ranks
from app.core.distributed.rows import all_gather_rows
from app.core.loading.batches import MicroBatch
from app.core.nested import map_tensors, tensors_in
from app.errors import Refusal


class CarriedRows:
    """Joins the rows that the micro-batches carry, and hands them out again in the next step.

    Every rank holds the rows of the whole batch, so the next step may be cut in any way.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.clear()

    def clear(self) -> None:
        self._from_last_step: dict[str, Any] = {}
        self._from_this_step: dict[str, Any] = {}
        self._of_this_pass: dict[int, dict[str, Any]] = {}  # by the index of the micro-batch

    def rows(self, name: str, rows: slice) -> Any:
        """Return a copy of these rows of the last step's value, or None if there is none."""

        def own_rows(tensor: Tensor) -> Tensor:
            if rows.stop > len(tensor):
                raise Refusal(
                    f"the last step carried {len(tensor)} rows of '{name}', but this batch has "
                    "more samples. A batch may be no larger than the one before it."
                )
            return tensor[rows].clone()

        return map_tensors(own_rows, self._from_last_step.get(name))

    def add(self, micro_batch: MicroBatch, values: Mapping[str, Any]) -> None:
        count = len(micro_batch.samples)
        for name, value in values.items():
            shapes = [list(tensor.shape) for tensor in tensors_in(value)]
            if not shapes or any(shape[:1] != [count] for shape in shapes):
                raise Refusal(
                    f"step.carry needs tensors with one row for each of the micro-batch's {count} "
                    f"samples, and '{name}' has the shapes {shapes}. An LSTM's state has the "
                    "layers first, so carry its transpose(0, 1)."
                )
        # Padding adds no rows, but tells a rank that has nothing else their shape and type.
        index, kept = (-1, 0) if micro_batch.is_padding else (micro_batch.index, count)
        copies = map_tensors(lambda tensor: tensor.detach()[:kept].clone(), dict(values))
        self._of_this_pass.setdefault(index, {}).update(copies)

    def end_pass(self, micro_batches: int) -> None:
        """Join the rows of all ranks. It is a collective if the script has carried any."""
        own, self._of_this_pass = self._of_this_pass, {}
        if not own:
            return
        if len(own) != micro_batches:
            raise Refusal("step.carry was called for some micro-batches only. Call it for all.")
        flat = {index: _flattened(values) for index, values in own.items()}
        joined = iter(all_gather_rows(flat, self._ranks).values())
        self._from_this_step |= map_tensors(lambda _: next(joined), next(iter(own.values())))

    def end_step(self) -> None:
        self._from_last_step |= self._from_this_step
        self._from_this_step = {}

    def state_dict(self) -> dict[str, Any]:
        return self._from_last_step

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._from_last_step = map_tensors(torch.clone, state)


def _flattened(values: dict[str, Any]) -> dict[str, Tensor]:
    return {
        f"{name}.{number}": tensor
        for name, value in values.items()
        for number, tensor in enumerate(tensors_in(value))
    }
