"""Merge and save what a module's steps accumulate: torchmetrics' states, and lists of outputs.

Each rank accumulates its own samples. Before the hooks of an epoch run, the ranks' results are
merged, so that the module sees what it would on one device.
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

from app.adapters.metric_states import load_metric_state, merge_metric_states, metric_state
from app.core.fingerprints import changed
from app.core.nested import back_to_gpu, is_plain, map_tensors, to_device, which_are_on_gpu
from app.errors import Refusal
from app.safeguards.inner_state import fingerprints_within, own_attributes

# A snapshot has `metrics` and `lists`, each by path, and `shared`, the lists' lengths after the
# last merge. Of a list it holds only the items that were added since then.
State = dict[str, Any]
Path = tuple[str | int, ...]  # an attribute's name, and keys within it
_MAX_DEPTH = 3
_FRAMEWORK_PREFIXES = ("_hparams", "_device", "_dtype", "_is_fsdp", "_fsdp", "_ddp")


class Accumulators:
    """The torchmetrics objects and the lists that a LightningModule holds, on this rank."""

    def __init__(self, module: nn.Module, callbacks: dict[str, Any], run: Any) -> None:
        """The lists of these named `callbacks` count too."""
        self._module, self._ranks, self._run = module, run.ranks, run
        self._of_callbacks = {f"<{n.rpartition('.')[2]}>": vars(c) for n, c in callbacks.items()}
        self.metrics = {name: m for name, m in module.named_modules() if isinstance(m, Metric)}
        for metric in self.metrics.values():
            # A metric's own sync would hang if the ranks have made different numbers of updates.
            # compute() reads the private `_to_sync`, which __init__ copied from sync_on_compute.
            metric.sync_on_compute = metric.dist_sync_on_step = metric._to_sync = False
        self.unmerged: list[str] = []  # changed attributes of which each rank has its own value
        self._shared_lengths: dict[Path, int] = {}  # how many first items all ranks have in common
        self._has_items_of_a_cpu_run = run.device.type == "cpu"
        self._awaits_first_step_on_gpu = self._has_step_hooks = False
        self.mark_all_as_shared()

    def snapshot(self) -> State:
        """Return the metrics' states, and the items added to lists since the last merge."""
        return {
            "metrics": {path: metric_state(metric) for path, metric in self.metrics.items()},
            "lists": self._added_items(),
            "shared": dict(self._shared_lengths),
        }

    def restore(self, state: State) -> None:
        self._shared_lengths = dict(state["shared"])
        for path, metric in self.metrics.items():
            load_metric_state(metric, state["metrics"].get(path))
        for *parents, key in state["lists"].keys() - self._lists().keys():
            if parents:  # a key that a step has added to a dict
                functools.reduce(operator.getitem, parents, self._user_attributes())[key] = []
        self._restore_lists(state["lists"])

    @contextmanager
    def merged(self) -> Iterator[None]:
        """Let the metrics and lists hold the results of all ranks within the block. Collective."""
        if self._ranks.size == 1:
            self._move_cpu_run_items_to_gpu()
            yield
            self.mark_all_as_shared()
            return
        fingerprints = self._fingerprint_other_state()
        self.unmerged = self._unmergeable_changes(fingerprints)
        if self._has_step_hooks:  # which change attributes too, but alike on all ranks
            own_values = {path: repr(each) for path, each in fingerprints.items()}
            first, *others = self._ranks.all_gather(own_values)
            differing = {p.partition(".")[0] for each in others for p in changed(first, each)}
            self.unmerged = [name for name in self.unmerged if name in differing]
        for name in self.unmerged:
            self._run.notices.add(
                f"the module's steps change {_described(name)}, and each rank has its own; to "
                "add up over all samples, use self.log, a torchmetrics metric or a list"
            )
        own = self.snapshot()
        self.restore(self.merge(self._ranks.all_gather(_detached(own))))
        self._move_cpu_run_items_to_gpu()
        counts = {path: metric.update_count for path, metric in self.metrics.items()}
        yield
        # The ranks' states must still add up to the total. So each rank takes its own state back
        # or, if a hook has updated or reset the metric, rank 0 alone keeps the result.
        for path, metric in self.metrics.items():
            if metric.update_count == counts[path]:
                load_metric_state(metric, own["metrics"][path])
            elif not self._ranks.is_main:
                load_metric_state(metric, None)
        self.mark_all_as_shared()

    @contextmanager
    def alike_on_all_ranks(self) -> Iterator[None]:
        """Count the items that the block adds to a list once, since every rank adds them."""
        self._has_step_hooks = True
        before = {path: len(items) for path, items in self._lists().items()}
        yield
        for path, items in self._lists().items():
            length = before.get(path, 0)
            if length == self._shared_lengths.get(path, 0):
                self._shared_lengths[path] = len(items)
            elif not self._ranks.is_main:  # the list has this rank's own items too
                del items[length:]

    def refuse_rank_dependent_logs(self, hook: str, logged: dict[str, Any]) -> None:
        """Refuse a hook whose logged values differ between ranks that have unmerged attributes.

        This is a collective. `logged` holds the numbers that this rank has logged in the hook.
        """
        own = {name: repr(float(value)) for name, value in logged.items()}
        of_ranks = self._ranks.all_gather((self.unmerged, own))
        unmerged = [_described(name) for names, _ in of_ranks for name in names]
        _, of_rank_0 = of_ranks[0]
        differing = [name for _, theirs in of_ranks for name in changed(of_rank_0, theirs)]
        if differing and unmerged:
            raise Refusal(
                f"{hook} logs a different {differing[0]} on each rank, since each rank keeps a "
                f"separate {', '.join(dict.fromkeys(unmerged))}. Accumulate with self.log, a "
                "torchmetrics metric or a list, which samerun merges across ranks, or use "
                "strategy=none."
            )

    def merge(self, states: list[State]) -> State:
        """Combine the snapshots of several ranks into one."""
        lists: dict[Path, list[Any]] = {}
        for state in states:
            for path, items in state["lists"].items():
                lists.setdefault(path, []).extend(items)
        metrics = {
            path: merge_metric_states(metric, [state["metrics"].get(path) for state in states])
            for path, metric in self.metrics.items()
        }
        return {"metrics": metrics, "lists": lists, "shared": self._shared_lengths}

    def storable(self) -> State:
        """Return a snapshot for a checkpoint, and add a notice for whatever it cannot hold."""
        state: State = _detached(self.snapshot())
        state["has_items_of_a_cpu_run"] = self._has_items_of_a_cpu_run
        lost = [path for path, items in state["lists"].items() if not is_plain(items)]
        for path in lost:
            del state["lists"][path]
        unmerged = self._unmergeable_changes(self._fingerprint_other_state())
        others = [n for n in unmerged if not is_plain(getattr(self._module, n, 0))]
        for name in [path[0] for path in lost] + others:
            self._run.notices.add(
                f"{_described(name)} holds more than tensors and plain values, so checkpoints "
                "leave it out, and a run that continues in mid-epoch loses its contents"
            )
        return state

    def load(self, of_ranks: list[State]) -> None:
        """Restore this rank's share of the saved snapshots, also on another number of ranks."""
        self._shared_lengths = of_ranks[0]["shared"]
        self._has_items_of_a_cpu_run |= of_ranks[0].get("has_items_of_a_cpu_run", True)
        on_gpu = self._run.device.type != "cpu"
        self._awaits_first_step_on_gpu = on_gpu and self._has_items_of_a_cpu_run
        own = self.merge(of_ranks[self._ranks.rank :: self._ranks.size])
        for path, metric in self.metrics.items():
            # A state without dist_reduce_fx can only be stacked. torchmetrics keeps those
            # functions in `_reductions`, and has no public accessor for them.
            stacks = None in metric._reductions.values() and len(of_ranks) > self._ranks.size
            if stacks and any(state["metrics"].get(path) for state in of_ranks):
                raise Refusal(
                    "the run stopped in mid-epoch, and the ranks' states of the metric "
                    f"self.{path} cannot be merged, since a state has no dist_reduce_fx. "
                    f"Continue on {len(of_ranks)} ranks or more."
                )
        self.restore(own)
        self._other_fingerprints = self._fingerprint_other_state()

    @contextmanager
    def in_training_step(self) -> Iterator[None]:
        """Wrap a training step, which matters only for the first after a CPU run moved to a GPU.

        That step may concatenate old and new items of a list, so it sees the old ones on the GPU.
        Afterwards, the new items show on which device the old ones belong.
        """
        if not self._awaits_first_step_on_gpu:
            yield
            return
        self._awaits_first_step_on_gpu = False
        added = self._added_items()
        moved = {path: to_device(items, self._run.device) for path, items in added.items()}
        originals = {}
        for path, items in added.items():
            for new, old in zip(moved[path], items, strict=True):
                originals[id(new)] = old
        self._restore_lists(moved)
        yield
        for items in self._lists().values():
            items[:] = [originals.get(id(item), item) for item in items]
        self._move_cpu_run_items_to_gpu()

    def _move_cpu_run_items_to_gpu(self) -> None:
        """Move list items from before a CPU run continued on a GPU to where the newer items are.

        On a CPU there is no telling `outputs.append(x)` from `outputs.append(x.cpu())`.
        """
        if self._run.device.type == "cpu" or not self._has_items_of_a_cpu_run:
            return
        for items in self._lists().values():
            # The newest item with a tensor on the GPU shows which of an item's tensors go there.
            flags_of_items = (which_are_on_gpu(item) for item in reversed(items))
            newest = next((flags for flags in flags_of_items if any(flags)), [])
            for number, item in enumerate(items):
                if type(item) is not list and not any(which_are_on_gpu(item)):
                    items[number] = back_to_gpu(item, newest, self._run.device)

    def mark_all_as_shared(self) -> None:
        """Take the module's present state as common to all ranks, to measure later changes from."""
        self._shared_lengths = {
            path: len(items) for path, items in self._lists(all_shared=True).items()
        }
        self._other_fingerprints = self._fingerprint_other_state()

    def _lists(self, all_shared: bool = False) -> dict[Path, list[Any]]:
        """Return the module's lists by path, including those within dicts and other lists.

        A list of lists, such as one for each loader, is searched only in the part that all ranks
        share. With `all_shared`, that is the whole list.
        """
        found: dict[Path, list[Any]] = {}

        def visit(path: Path, value: Any) -> None:
            if type(value) is list:
                found[path] = value
                shared = value if all_shared else value[: self._shared_lengths.get(path, 0)]
                value = dict(enumerate(shared)) if shared and type(shared[0]) is list else None
            if not isinstance(value, dict):
                return
            for key, part in value.items():
                if type(key) in (int, str) and len(path) < _MAX_DEPTH:
                    visit((*path, key), part)

        visit((), self._user_attributes())
        return found

    def _restore_lists(self, added: dict[Path, list[Any]]) -> None:
        """Cut each list back to its shared part, and append its items from `added`."""
        for path, items in self._lists().items():
            items[self._shared_lengths.get(path, 0) :] = added.get(path, [])

    def _unmergeable_changes(self, now: dict[str, object]) -> list[str]:
        """Return the attributes that steps have changed in ways that cannot be merged."""
        paths = changed(self._other_fingerprints, now)
        return sorted({path.partition(".")[0] for path in paths})

    def _fingerprint_other_state(self) -> dict[str, object]:
        """Fingerprint the module's attributes, without submodules and items added to lists."""
        added = self._added_items()
        self._restore_lists({})
        # The run keeps the buffers of the state_dict equal on all ranks, so only the others are
        # looked at. nn.Module has no public list of its non-persistent buffers.
        unsaved = self._module._non_persistent_buffers_set
        held = self._user_attributes() | {name: getattr(self._module, name) for name in unsaved}
        found = fingerprints_within(held, leave_out=self._module.modules())
        self._restore_lists(added)
        return found

    def _added_items(self) -> dict[Path, list[Any]]:
        lists = {
            path: items[self._shared_lengths.get(path, 0) :]
            for path, items in self._lists().items()
        }
        return {path: items for path, items in lists.items() if items}

    def _user_attributes(self) -> dict[str, Any]:
        own = own_attributes(self._module).items()
        return self._of_callbacks | {
            n: v for n, v in own if not (n.startswith(_FRAMEWORK_PREFIXES) or inspect.isroutine(v))
        }


def _described(name: str | int) -> str:
    return f"the callback {str(name)[1:-1]}" if str(name).startswith("<") else f"self.{name}"


def _detached(state: Any) -> Any:
    return map_tensors(torch.Tensor.detach, state)
