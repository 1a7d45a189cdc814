"""Implement `self.log`, with Lightning's defaults and names, over the samples of all ranks."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from app.core.batch_norm.side_by_side import PassState, attributes_of_each_pass
from app.errors import Refusal

_REDUCTIONS: dict[Any, str] = {torch.mean: "mean", torch.sum: "sum", torch.max: "max"}
_REDUCTIONS |= {torch.min: "min", sum: "sum", max: "max", min: "min"}
_MAX_VALUES_ON_GPU = 100  # values are read in groups, since each read waits for the GPU
# Used in place of a split's name, for what the latest training step has logged with on_step.
LAST_STEP = "step"

# One entry for each logged name. An entry has the `names` to report it under, and either `metric`,
# the path of a torchmetrics object in the module, or `reduce`, `weights` and `values`.
Entries = dict[str, dict[str, Any]]


class Call(NamedTuple):
    """The step or hook that is under way."""

    split: str
    weight: int  # a step's number of samples, or 1 for a hook. With 0, its numbers are ignored
    is_training_step: bool
    dataloader_idx: int | None = None


class Logged:
    """Collects what a module logs, and reduces it by step and by epoch."""

    def __init__(self, metrics: dict[str, Metric], run: Any) -> None:
        self._paths = {id(metric): path for path, metric in metrics.items()}
        self._metrics, self._ranks, self._notices = metrics, run.ranks, run.notices
        self._call, self._step = Call("train", 0, False), -1
        self._has_several_micro_batches = False
        self._step_values: dict[str, Any] = {}
        self.call_values: dict[str, Any] = {}  # the numbers that this rank's call has logged
        self._by_split: dict[str, Entries] = {}

    def begin(self, call: Call, progress: Any = None) -> None:
        """Start collecting for a step or hook. Only a step passes its `progress`."""
        self._call, self.call_values = call, {}
        self._has_several_micro_batches = bool(
            progress and (progress.micro_batch or self._ranks.size > 1)
        )
        if progress and call.is_training_step and progress.step != self._step:
            self._step = progress.step
            self.forget(LAST_STEP)

    def of_each_pass(self) -> PassState:
        """Keep apart what steps log while they run side by side."""
        names = ("_call", "call_values", "_step_values", "_has_several_micro_batches")
        return attributes_of_each_pass(self, *names)._replace(begin=self.take_step_values)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        **_: Any,  # such as sync_dist, since values are always reduced over all ranks
    ) -> None:
        """Record a number or a torchmetrics object. This replaces `LightningModule.log`."""
        split, weight, is_training_step, loader = self._call
        on_step = is_training_step if on_step is None else on_step
        on_epoch = not is_training_step if on_epoch is None else on_epoch
        suffix = f"/dataloader_idx_{loader}" if add_dataloader_idx and loader is not None else ""
        names: list[str] = []  # under which the epoch's value is reported
        if on_epoch:
            names.append(f"{name}{suffix}")
            if on_step:
                names.append(f"{name}_epoch{suffix}")
        if isinstance(value, Metric):
            # Record even a metric that is logged only by step, so that the epoch's end resets it.
            entry = {"names": names, "metric": self._path_of(name, value)}
            self._by_split.setdefault(split, {})[f"{name}{suffix}"] = entry
            # This is the result of the metric's last forward(), which has no public accessor.
            value = value._forward_cache
        else:
            self.call_values[name] = value = _as_scalar(name, value)
            if on_epoch and weight:
                size = weight if batch_size is None else batch_size
                self._add(split, names, value, size, _reduction_name(reduce_fx))
        if on_step and weight and value is not None and (split == "train" or not on_epoch):
            step_name = f"{name}_step" if on_epoch else name
            self._log_by_step(f"{step_name}{suffix}", value, reduce_fx)

    def log_dict(self, dictionary: Any, *arguments: Any, **options: Any) -> None:
        is_collection = isinstance(dictionary, MetricCollection)
        items = dictionary.items(copy_state=False) if is_collection else dictionary.items()
        for name, value in items:
            self.log(name, value, *arguments, **options)

    def take_step_values(self) -> dict[str, Any]:
        """Return the values logged with on_step since this was last called, and clear them."""
        taken, self._step_values = self._step_values, {}
        return taken

    def forget(self, split: str) -> None:
        self._by_split.pop(split, None)

    def storable(self, split: str) -> Entries:
        """Return this rank's entries for the split, with their values as plain floats."""
        return {
            name: entry | {"values": list(map(float, entry.get("values", [])))}
            for name, entry in self._by_split.get(split, {}).items()
        }

    def load(self, of_ranks: list[Entries]) -> None:
        """Restore the training epoch's entries from those that the given ranks have saved."""
        self._by_split["train"] = _join_ranks(of_ranks)

    def values_so_far(self, split: str) -> dict[str, float]:
        """Return the split's values, reduced over all ranks.

        This is a collective, to be called within `Accumulators.merged()`.
        """
        return self._values_of(_join_ranks(self._ranks.all_gather(self.storable(split))))

    def end_epoch(self, split: str) -> dict[str, float]:
        """Return what `values_so_far` does, then reset the logged metrics and clear the split."""
        entries = _join_ranks(self._ranks.all_gather(self.storable(split)))
        values = self._values_of(entries)
        for entry in entries.values():
            if "metric" in entry:
                self._metrics[entry["metric"]].reset()
        self.forget(split)
        return values

    def _values_of(self, entries: Entries) -> dict[str, float]:
        values: dict[str, float] = {}
        for entry in entries.values():
            if not entry["names"]:
                continue
            if "metric" in entry:
                value = _as_scalar(entry["names"][0], self._metrics[entry["metric"]].compute())
            else:
                value = _reduce_values(entry["reduce"], entry["weights"], entry["values"])
            values |= dict.fromkeys(entry["names"], float(value))
        return values

    def _add(self, split: str, names: list[str], value: Any, weight: float, reduce: str) -> None:
        blank = {"names": names, "reduce": reduce, "weights": [], "values": []}
        entry = self._by_split.setdefault(split, {}).setdefault(names[0], blank)
        entry["weights"].append(float(weight))
        values = entry["values"]
        values.append(value)
        if len(values) % _MAX_VALUES_ON_GPU == 0:
            values[-_MAX_VALUES_ON_GPU:] = map(float, values[-_MAX_VALUES_ON_GPU:])

    def _log_by_step(self, name: str, value: Any, reduce_fx: Any) -> None:
        self._step_values[name] = value
        if self._call.is_training_step:
            self._add(LAST_STEP, [name], value, self._call.weight, "mean")
            if self._has_several_micro_batches and _reduction_name(reduce_fx) != "mean":
                self._notices.add(
                    f"{name} is a mean over each step's micro-batches; reduce_fx applies only to "
                    "the epoch's value"
                )

    def _path_of(self, name: str, metric: Metric) -> str:
        if id(metric) not in self._paths:
            raise Refusal(
                f"self.log('{name}') got a metric that is not part of the module. Create it in "
                "__init__, as an attribute."
            )
        return self._paths[id(metric)]


def _join_ranks(of_ranks: list[Entries]) -> Entries:
    entries: Entries = {}
    for of_rank in of_ranks:
        for name, entry in of_rank.items():
            joined = entries.setdefault(name, entry | {"weights": [], "values": []})
            joined["weights"] += entry.get("weights", [])
            joined["values"] += entry["values"]
    return entries


def _as_scalar(name: str, value: Any) -> Tensor | float:
    """Return a logged value as one number. A GPU's tensor stays there, to avoid a sync."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item() if value.is_cpu else value.detach().clone()
    if not isinstance(value, Tensor | Mapping | str) and hasattr(value, "__float__"):
        return float(value)
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value)
    raise Refusal(f"self.log('{name}') got {found}. Log one number, or use self.log_dict.")


def _reduction_name(given: Any) -> str:
    name = _REDUCTIONS.get(given, str(given).lower().replace("avg", "mean"))
    if name not in _REDUCTIONS.values():
        raise Refusal(f"self.log cannot reduce by {given}. Use mean, sum, min, max or a metric.")
    return name


def _reduce_values(reduction: str, weights: list[float], values: list[float]) -> float:
    """Reduce the values to one. Sums are exact, so the order of the ranks does not matter."""
    if not all(map(math.isfinite, values)) and reduction in ("mean", "sum"):
        return sum(values)
    if reduction == "mean":
        total = math.fsum(weight * value for weight, value in zip(weights, values, strict=True))
        return total / (math.fsum(weights) or math.nan)
    if reduction == "sum":
        return math.fsum(values)
    return max(values) if reduction == "max" else min(values)
