"""What a module's steps add up for its epoch's end: torchmetrics' states, and lists of outputs.

Each rank adds up its own samples. For the hooks, these are merged, so that the module sees what it
would on one device.
"""

import functools
import inspect
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from app.core.fingerprints import changed
from app.core.nested import back_to_gpu, is_plain, map_tensors, to_device, which_are_on_gpu
from app.errors import Refusal
from app.safeguards.inner_state import fingerprints_within, own_attributes

# By the path of each metric and list. Of a list, only what was added since the last hook.
State = dict[str, Any]
Path = tuple[str | int, ...]  # an attribute's name, and keys within it
_MOST_LEVELS = 3
_NOT_THE_USERS = ("_hparams", "_device", "_dtype", "_is_fsdp", "_fsdp", "_ddp")


class Accumulators:
    def __init__(self, module: nn.Module, run: Any) -> None:
        self._module, self._ranks, self._run = module, run.ranks, run
        self.metrics = {name: m for name, m in module.named_modules() if isinstance(m, Metric)}
        for metric in self.metrics.values():
            # Its own exchange would hang where ranks have made different numbers of updates.
            metric.sync_on_compute = metric.dist_sync_on_step = metric._to_sync = False
        self.unmerged: list[str] = []  # the attributes of which each rank has its own
        self._shared: dict[Path, int] = {}  # the lengths that the lists have on every rank
        self._has_items_of_a_cpu_run = run.device.type == "cpu"
        self._awaits_first_step_on_gpu = False
        self._note_what_is_shared()

    def snapshot(self) -> State:
        return {
            "metrics": {path: _state_of(metric) for path, metric in self.metrics.items()},
            "lists": self._added(),
            "shared": dict(self._shared),
        }

    def restore(self, state: State) -> None:
        self._shared = dict(state["shared"])
        for path, metric in self.metrics.items():
            _load(metric, state["metrics"].get(path))
        for *parents, key in state["lists"].keys() - self._lists().keys():
            if parents:  # a key that a step has added to a dict
                functools.reduce(operator.getitem, parents, vars(self._module))[key] = []
        self._restore_lists(state["lists"])

    @contextmanager
    def merged(self) -> Iterator[None]:
        """Every rank must ask."""
        if self._ranks.size == 1:
            self._place_items_of_a_cpu_run()
            yield
            self._note_what_is_shared()
            return
        self.unmerged = self._others_changed()
        for name in self.unmerged:
            self._run.notices.add(
                f"the module's steps change self.{name}, and each rank has its own; to add up "
                "over all samples, use self.log, a torchmetrics metric or a list"
            )
        own = self.snapshot()
        self.restore(self.merge(self._ranks.all_gather(_detached(own))))
        self._place_items_of_a_cpu_run()
        counts = {path: metric.update_count for path, metric in self.metrics.items()}
        yield
        # The sum over the ranks must stay the whole.
        for path, metric in self.metrics.items():
            if metric.update_count == counts[path]:
                _load(metric, own["metrics"][path])
            elif not self._ranks.is_main:
                _load(metric, None)
        self._note_what_is_shared()

    def refuse_sums_of_one_rank(self, hook: str, logged: dict[str, Any]) -> None:
        """Every rank must ask, with what it has logged in that hook."""
        own = {name: repr(float(value)) for name, value in logged.items()}
        of_ranks = self._ranks.all_gather((self.unmerged, own))
        unmerged = [f"self.{name}" for names, _ in of_ranks for name in names]
        for name in [n for _, theirs in of_ranks for n in changed(of_ranks[0][1], theirs)]:
            if unmerged:
                raise Refusal(
                    f"{hook} logs another {name} on each rank, since each has its own "
                    f"{', '.join(dict.fromkeys(unmerged))}. Add up with self.log, a torchmetrics "
                    "metric or a list, which are merged, or use strategy=none."
                )

    def merge(self, states: list[State]) -> State:
        lists: dict[Path, list[Any]] = {}
        for state in states:
            for path, items in state["lists"].items():
                lists.setdefault(path, []).extend(items)
        metrics = {
            path: _merged(metric, [state["metrics"].get(path) for state in states])
            for path, metric in self.metrics.items()
        }
        return {"metrics": metrics, "lists": lists, "shared": self._shared}

    def storable(self) -> State:
        state: State = _detached(self.snapshot())
        state["has_items_of_a_cpu_run"] = self._has_items_of_a_cpu_run
        lost = [path for path, items in state["lists"].items() if not is_plain(items)]
        for path in lost:
            del state["lists"][path]
        others = [n for n in self._others_changed() if not is_plain(getattr(self._module, n, 0))]
        for name in [path[0] for path in lost] + others:
            self._run.notices.add(
                f"self.{name} holds more than tensors and plain values, so a continued epoch will "
                "lack what is in it now"
            )
        return state

    def load(self, of_ranks: list[State]) -> None:
        """The ranks may be others than those that saved it."""
        self._shared = of_ranks[0]["shared"]
        self._has_items_of_a_cpu_run |= of_ranks[0].get("has_items_of_a_cpu_run", True)
        on_gpu = self._run.device.type != "cpu"
        self._awaits_first_step_on_gpu = on_gpu and self._has_items_of_a_cpu_run
        own = self.merge(of_ranks[self._ranks.rank :: self._ranks.size])
        for path, metric in self.metrics.items():
            stacks = None in metric._reductions.values() and len(of_ranks) > self._ranks.size
            if stacks and any(state["metrics"].get(path) for state in of_ranks):
                raise Refusal(
                    f"self.{path} was stopped in mid-epoch, and its states cannot be merged. "
                    f"Continue on {len(of_ranks)} ranks or more."
                )
        self.restore(own)
        self._others = self._fingerprints_of_others()

    @contextmanager
    def in_training_step(self) -> Iterator[None]:
        """Show the first step on a GPU what a CPU's steps have added to lists on that GPU.

        The step may join old and new items. Afterwards, the new ones tell where the old belong.
        """
        if not self._awaits_first_step_on_gpu:
            yield
            return
        self._awaits_first_step_on_gpu = False
        added = self._added()
        moved = {path: to_device(items, self._run.device) for path, items in added.items()}
        originals = {
            id(new): old for p in added for new, old in zip(moved[p], added[p], strict=True)
        }
        self._restore_lists(moved)
        yield
        for items in self._lists().values():
            items[:] = [originals.get(id(item), item) for item in items]
        self._place_items_of_a_cpu_run()

    def _place_items_of_a_cpu_run(self) -> None:
        """Move what a list got before the run went from a CPU to a GPU to where newer items are.

        On a CPU there is no telling `outputs.append(x)` from `outputs.append(x.cpu())`.
        """
        if self._run.device.type == "cpu" or not self._has_items_of_a_cpu_run:
            return
        for items in self._lists().values():
            newest = next(filter(any, map(which_are_on_gpu, reversed(items))), [])
            for number, item in enumerate(items):
                if type(item) is not list and not any(which_are_on_gpu(item)):
                    items[number] = back_to_gpu(item, newest, self._run.device)

    def _note_what_is_shared(self) -> None:
        self._shared = {path: len(items) for path, items in self._lists(all_shared=True).items()}
        self._others = self._fingerprints_of_others()

    def _lists(self, all_shared: bool = False) -> dict[Path, list[Any]]:
        """The module's own, also within a dict, or within a list as one for each loader."""
        found: dict[Path, list[Any]] = {}

        def visit(path: Path, value: Any) -> None:
            if type(value) is list:
                found[path] = value
                shared = value if all_shared else value[: self._shared.get(path, 0)]
                value = dict(enumerate(shared)) if shared and type(shared[0]) is list else None
            for key, part in value.items() if isinstance(value, dict) else []:
                if type(key) in (int, str) and len(path) < _MOST_LEVELS:
                    visit((*path, key), part)

        visit((), self._attributes())
        return found

    def _restore_lists(self, added: dict[Path, list[Any]]) -> None:
        for path, items in self._lists().items():
            items[self._shared.get(path, 0) :] = added.get(path, [])

    def _others_changed(self) -> list[str]:
        """The attributes that steps have changed in ways that cannot be merged."""
        paths = changed(self._others, self._fingerprints_of_others())
        return sorted({path.partition(".")[0] for path in paths})

    def _fingerprints_of_others(self) -> dict[str, object]:
        added = self._added()
        self._restore_lists({})
        # Those buffers that the run keeps in step are in the state_dict.
        unsaved = self._module._non_persistent_buffers_set
        held = self._attributes() | {name: getattr(self._module, name) for name in unsaved}
        found = fingerprints_within(held, leave_out=self._module.modules())
        self._restore_lists(added)
        return found

    def _added(self) -> dict[Path, list[Any]]:
        lists = {path: items[self._shared.get(path, 0) :] for path, items in self._lists().items()}
        return {path: items for path, items in lists.items() if items}

    def _attributes(self) -> dict[str, Any]:
        own = own_attributes(self._module).items()
        return {n: v for n, v in own if not (n.startswith(_NOT_THE_USERS) or inspect.isroutine(v))}


def _detached(state: Any) -> Any:
    return map_tensors(torch.Tensor.detach, state)


def _state_of(metric: Metric) -> State | None:
    if not metric.update_count:
        return None
    # Tensors are added to in place, and lists are appended to.
    values = {
        n: list(v) if isinstance(v, list) else v.clone() for n, v in metric.metric_state.items()
    }
    return {"values": values, "updates": metric.update_count}


def _load(metric: Metric, state: State | None) -> None:
    """Not by metric.reset(), which a wrapper passes on to the metrics within it."""
    Metric.reset(metric)
    if state:
        values = state["values"].items()
        vars(metric).update({n: list(v) if isinstance(v, list) else v.clone() for n, v in values})
        metric._update_count = state["updates"]


def _on_device_of(metric: Metric, state: State) -> State:
    """A checkpoint of a run on a CPU has all states there. `compute_on_cpu` keeps lists there."""
    values = {
        name: value
        if metric.compute_on_cpu and isinstance(value, list)
        else to_device(value, metric.device)
        for name, value in state["values"].items()
    }
    return state | {"values": values}


def _merged(metric: Metric, states: list[State | None]) -> State | None:
    """As torchmetrics does across ranks. Its merge_state refuses many of its own metrics."""
    used = [_on_device_of(metric, state) for state in states if state]
    if len(used) < 2:
        return used[0] if used else None
    values: dict[str, Any] = {}
    for name, reduce in metric._reductions.items():
        parts = [state["values"][name] for state in used]
        if isinstance(parts[0], list):
            values[name] = [item for part in parts for item in part]
        else:
            values[name] = reduce(torch.stack(parts)) if callable(reduce) else torch.stack(parts)
    return {"values": values, "updates": sum(state["updates"] for state in used)}
