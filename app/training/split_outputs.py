"""The `outputs` that a task collects for its `score_split`: tensors, text or rows of any length."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from app.core.nested import map_tensors
from app.errors import Refusal

# By name, a tensor with a row for each sample, or a list with an item for each.
Outputs = dict[str, Any]


def copy_outputs_to_cpu(given: Any) -> Outputs:
    """Check a micro-batch's outputs, and copy their tensors to the CPU."""
    is_valid = isinstance(given, Mapping) and all(
        isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim)
        for value in given.values()
    )
    if not is_valid:
        raise Refusal(
            "the task's `outputs` must be a dict of tensors with a row for each sample, or of "
            "lists with an item for each."
        )
    return copy_rows_to_cpu({n: v if isinstance(v, Tensor) else list(v) for n, v in given.items()})


def copy_rows_to_cpu(rows: Outputs) -> Outputs:
    """Copy all tensors to the CPU, with half precision widened to fp32."""
    return {name: map_tensors(_copied_to_cpu, value) for name, value in rows.items()}


def _copied_to_cpu(tensor: Tensor) -> Tensor:
    # NumPy has no bf16, and a sum over a whole split would overflow fp16.
    widened = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    # Copy, because a view would keep its whole batch alive. The copy blocks, since a non-blocking
    # one goes to pinned memory, and a whole split's rows would pile up there.
    return widened.detach().to("cpu", copy=True)


def join_outputs(parts: list[Outputs]) -> Outputs:
    """Join the micro-batches' outputs: lists into one list, and tensors into one tensor."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        if not all(name in part for part in parts):
            raise Refusal(
                f"the task's `outputs` cannot be joined, since only some batches have '{name}'. "
                "Give every batch the same names."
            )
        values = [part[name] for part in parts]
        if not all(isinstance(value, Tensor) for value in values):
            joined[name] = [item for value in values for item in value]
            continue
        try:
            joined[name] = torch.cat(values)  # type: ignore[assignment]
        except RuntimeError as error:
            # A list here would make the type depend on how the split is cut into batches.
            raise Refusal(
                f"the task's outputs['{name}'] cannot be joined ({error}). For rows of unequal "
                "length, return a list of them, as in list(tensor)."
            ) from None
    return joined
