"""Deciding which parameters go to which optimizer."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from app.config.building import build_callable
from app.config.optimizers import OptimizerEntry
from app.errors import Refusal, unmatched_pattern
from app.training.model.task_module import TaskModule

# What torch's optimizers take: parameters, pairs of a name and a parameter, or groups of those.
Params = list[Any]


def assign_parameters(entries: list[OptimizerEntry], module: TaskModule) -> list[Params]:
    """Return each entry's parameters. A trainable one goes to the first entry that asks for it."""
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if entries[0].name is None:
        return [with_scalars_last(_params_of_single_optimizer(entries[0], module, trainable))]
    free, assigned = set(trainable.values()), []
    for entry in entries:
        params = _restricted_to(free, with_scalars_last(_requested_params(entry, module)))
        if not params:
            raise Refusal(
                f"optimizers.{entry.name} gets no parameter: all that it asks for are frozen, or "
                "belong to an earlier entry. Put the narrower entry first."
            )
        free -= set(parameters_in(params))
        assigned.append(params)
    if left := [name.removeprefix("model.") for name, p in trainable.items() if p in free]:
        others = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise Refusal(
            f"no entry of `optimizers` has the trainable parameter {left[0]}{others}. Add a "
            'pattern for it, such as "*" in the last entry, or freeze it.'
        )
    return assigned


def parameters_in(params: Params) -> Iterator[nn.Parameter]:
    for item in params:
        if isinstance(item, dict):
            yield from parameters_in(item["params"])
        else:
            yield item[-1] if isinstance(item, tuple) else item


def with_scalars_last(params: Any) -> Params:
    """Move 0-dimensional parameters to the end, also within each group.

    Scalars are never sharded, and loss scaling treats all gradients as it does the first one,
    whether that is sharded or not.
    """

    def is_scalar(item: Any) -> bool:
        if isinstance(item, dict):
            return all(map(is_scalar, item.get("params", [])))
        return getattr(item[-1] if isinstance(item, tuple) else item, "ndim", None) == 0

    items = [params] if isinstance(params, Tensor) else list(params)
    for index, item in enumerate(items):
        if isinstance(item, dict) and not isinstance(item.get("params", set()), set):
            items[index] = item | {"params": with_scalars_last(item["params"])}
    return sorted(items, key=is_scalar)


def _params_of_single_optimizer(
    entry: OptimizerEntry, module: TaskModule, trainable: dict[str, nn.Parameter]
) -> Params:
    """Return all trainable parameters, or else the user's groups plus the task's parameters."""
    if entry.parameters is None:
        return list(trainable.values())
    choose = build_callable("parameter_groups", entry.parameters, "(model) -> groups")
    groups = list(choose(module.model))
    of_task = [p for name, p in trainable.items() if name.startswith("task.")]
    if groups and isinstance(groups[0], dict):
        return groups + ([{"params": of_task}] if of_task else [])
    return groups + of_task


def _requested_params(entry: OptimizerEntry, module: TaskModule) -> Any:
    """Return the parameters that an entry's function returns, or that its patterns match."""
    key = entry.key("parameters")
    if not isinstance(entry.parameters, list):
        chosen = build_callable(key, entry.parameters, "(model) -> parameters")(module.model)
        if isinstance(chosen, set) or not hasattr(chosen, "__iter__"):
            raise Refusal(f"{key} returned a {type(chosen).__name__}. Return a list of parameters.")
        return chosen
    # A tied parameter can be matched by any of its names.
    everything = module.named_parameters(remove_duplicate=False)
    named = {name.removeprefix("model."): parameter for name, parameter in everything}
    for pattern in entry.parameters:
        if not any(fnmatchcase(name, pattern) for name in named):
            raise unmatched_pattern(key, pattern, named)
    matching = [name for name in named if any(fnmatchcase(name, p) for p in entry.parameters)]
    return dict.fromkeys(named[name] for name in matching)


def _restricted_to(free: set[nn.Parameter], params: Params) -> Params:
    """Keep only the parameters that are in `free`, and drop the groups that become empty."""
    kept = []
    for item in params:
        if isinstance(item, dict):
            item = item | {"params": _restricted_to(free, item.get("params", []))}
        if any(parameter in free for parameter in parameters_in([item])):
            kept.append(item)
    return kept
