"""Copying, restoring and merging the state of one torchmetrics object."""

from typing import Any

import torch
from torchmetrics import Metric

from app.core.nested import to_device

MetricState = dict[str, Any]  # its `values` by name, and its number of `updates`


def metric_state(metric: Metric) -> MetricState | None:
    if not metric.update_count:
        return None
    # Copy them, since update() changes tensors and lists in place.
    values = {
        n: list(v) if isinstance(v, list) else v.clone() for n, v in metric.metric_state.items()
    }
    return {"values": values, "updates": metric.update_count}


def load_metric_state(metric: Metric, state: MetricState | None) -> None:
    """Set the metric's state, or reset it if `state` is None.

    This calls the base class's reset(), since a wrapper's own also resets the metrics within it.
    """
    Metric.reset(metric)
    if state:
        values = state["values"].items()
        vars(metric).update({n: list(v) if isinstance(v, list) else v.clone() for n, v in values})
        metric._update_count = state["updates"]  # the public `update_count` has no setter


def _on_device_of(metric: Metric, state: MetricState) -> MetricState:
    """Move a state to the metric's device, since a CPU run's checkpoint has it on the CPU.

    With `compute_on_cpu`, lists stay where they are.
    """
    values = {}
    for name, value in state["values"].items():
        stays_on_cpu = metric.compute_on_cpu and isinstance(value, list)
        values[name] = value if stays_on_cpu else to_device(value, metric.device)
    return state | {"values": values}


def merge_metric_states(metric: Metric, states: list[MetricState | None]) -> MetricState | None:
    """Combine a metric's states as torchmetrics does across ranks.

    `Metric.merge_state` would not do: it refuses any metric whose `full_state_update` is not False.
    """
    used = [_on_device_of(metric, state) for state in states if state]
    if len(used) < 2:
        return used[0] if used else None
    values: dict[str, Any] = {}
    for name, reduce in metric._reductions.items():  # no public accessor gives these functions
        parts = [state["values"][name] for state in used]
        if isinstance(parts[0], list):
            values[name] = [item for part in parts for item in part]
        else:
            values[name] = reduce(torch.stack(parts)) if callable(reduce) else torch.stack(parts)
    return {"values": values, "updates": sum(state["updates"] for state in used)}
