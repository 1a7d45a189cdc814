"""Running a script's function on each batch of a loader, for `evaluate` and `predict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.gradients.loss_weights import weight_of
from app.core.loading.batches import MicroBatch
from app.core.means import PassMetrics, weighted_means
from app.core.system.heartbeat import heartbeat
from app.errors import Refusal
from app.scripts.modules import Modules
from app.training.model.task_module import checked_weight
from app.training.split_outputs import copy_rows_to_cpu

Function = Callable[[Any], Any]
Results = Iterable[tuple[MicroBatch, Any]]


def run_on_batches(
    function: Function, batches: Results, modules: Modules, runtime: Runtime
) -> Iterator[tuple[MicroBatch, Any]]:
    """Yield what the function returns for each micro-batch that is not padding.

    Call it within `modules.scoring()`.
    """
    for micro_batch, inputs in batches:
        heartbeat()
        modules.begin_forward(trains=False)
        with runtime.seeded_autocast(micro_batch.seed):
            returned = function(inputs)
        runtime.end_scoring()
        if not micro_batch.is_padding:
            yield micro_batch, returned


def means_of(results: Results, runtime: Runtime) -> dict[str, float]:
    """Return the mean of each value over the micro-batches of all ranks. It is a collective."""
    passes = []
    for micro_batch, returned in results:
        values = {"loss": returned} if isinstance(returned, Tensor) else returned
        if not isinstance(values, Mapping):
            raise Refusal(
                "the function of session.evaluate must return a dict of means over its batch, such "
                f"as {{'loss': loss}}, and has returned a {type(returned).__name__}."
            )
        given = checked_weight(values["weight"]) if "weight" in values else None
        means = {f"/{n}": _mean(n, value) for n, value in values.items() if n != "weight"}
        if weight := weight_of(micro_batch, given):
            passes.append(PassMetrics(weight, means, micro_batch.index))
    runtime.synchronize()
    return weighted_means(passes, runtime.ranks, split="")


def rows_of(results: Results, runtime: Runtime) -> Any:
    """Join the rows from all ranks in order, as a tensor, or a tuple or dict of tensors."""
    own = [(each.index, *_checked_rows(returned, each)) for each, returned in results]
    parts = sorted(
        (p for of_rank in runtime.ranks.all_gather(own) for p in of_rank), key=lambda p: p[0]
    )
    if not parts:
        raise Refusal("session.predict was given a loader with no samples. Check its dataset.")
    _, kind, first = parts[0]
    try:
        joined = {name: torch.cat([rows[name] for _, _, rows in parts]) for name in first}
    except (KeyError, RuntimeError) as error:
        raise Refusal(
            f"the rows of session.predict cannot be joined ({error}). Return the same names for "
            "every batch, and shapes that differ in their first dimension alone."
        ) from None
    if kind is dict:
        return joined
    return tuple(joined.values()) if kind is tuple else joined[0]


def _mean(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):  # it stays on its device, so that no pass waits for it
        return value.detach() if value.ndim == 0 else value.detach().double().mean()
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Refusal(
            f"the function of session.evaluate has returned a {type(value).__name__} as '{name}'. "
            "Return a number or a tensor, or collect other results with session.predict."
        ) from None


def _checked_rows(returned: Any, micro_batch: MicroBatch) -> tuple[type, dict[Any, Tensor]]:
    """Return the kind of container that the function has returned, and its tensors on the CPU."""
    kind: type = Tensor
    rows: dict[Any, Any] = {0: returned}
    if isinstance(returned, Mapping):
        kind, rows = dict, dict(returned)
    elif isinstance(returned, tuple | list):
        kind, rows = tuple, dict(enumerate(returned))
    count = len(micro_batch.samples)
    for value in rows.values():
        if not isinstance(value, Tensor) or value.shape[:1] != (count,):
            found = (
                f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise Refusal(
                "the function of session.predict must return a tensor, or a tuple or dict of "
                f"tensors, with a row for each of the batch's {count} samples. It gave {found}."
            )
    return kind, copy_rows_to_cpu(rows)
