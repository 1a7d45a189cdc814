"""Finding the state outside the `state_dict` that a model carries from one pass to the next.

Many attributes change in training. Most are caches or stored outputs, which a continued run does
not need. So a micro-batch is run again with the changed attributes as such a run would find them.
Those that change the loss are "carried", and from then on checkpoints hold them.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from app.core.fingerprints import changed
from app.core.nested import is_plain
from app.safeguards.inner_state import fingerprints_within
from app.safeguards.inventory import ATTRIBUTES, BUFFERS, Entry, Fingerprints, Inventory, Kind
from app.safeguards.policy import Change, enforce, has_room_for_a_trial, snapshot_all

# It runs a micro-batch, and returns its loss, or None if the pass has raised an error.
RunPass = Callable[[], Tensor | None]
_GPU_ROUNDING = 1e-4  # kernels that are not deterministic change a loss by far less than this share


class CarriedState:
    """Finds, by trial, which attributes a checkpoint must hold. Every rank makes the same calls."""

    def __init__(self, inventory: Inventory, has_load_hook: bool = False) -> None:
        """With `has_load_hook`, the user's own code may restore what the run cannot save."""
        self._inventory, self._runtime = inventory, inventory.runtime
        self._has_load_hook = has_load_hook
        self._to_be_restored: dict[str, str | None] = {}  # a fingerprint of each, by path
        self._steps_that_wrote: dict[str, int] = {}  # by path, of the steps that were audited
        self._lost: list[str] = []  # what is carried, but cannot be saved

    def mark_start(self) -> None:
        """Remember the attributes as a continued run has them before it loads its checkpoint."""
        if self._runtime.notices.safeguards_are_on:
            self._at_start = self._inventory.copy_loose(with_large_tensors=False)
            self._fingerprints_at_start = self._inventory.fingerprints(Kind.LOOSE)

    def note_writes(self, before: Fingerprints, after: Fingerprints) -> None:
        """Note the attributes that the passes of one step have written."""
        for path in _paths(changed(before, after)):
            self._steps_that_wrote[path] = self._steps_that_wrote.get(path, 0) + 1

    def check(self, now: Fingerprints, run_pass: RunPass, has_several_passes: bool) -> None:
        """Try the attributes that have changed, and apply the policy to those that are carried."""
        inventory = self._inventory
        new = _paths(changed(self._fingerprints_at_start, now)) - inventory.carried
        new |= {path for path, *_ in inventory.iterator_slots()} - inventory.carried
        # What a hook sets is the same on every rank, and is saved in any case.
        set_by_hooks = _paths(inventory.values(ATTRIBUTES)) - self._steps_that_wrote.keys()
        set_by_hooks -= inventory.counters
        own = {path for path in new - set_by_hooks if not inventory.saves_itself(path)}
        if (candidates := self._of_any_rank(own)) and has_room_for_a_trial(inventory):
            self._try(candidates, run_pass)
            inventory.carried.update(self._of_any_rank(inventory.used_iterators & own))
        if inventory.carried or inventory.counters:
            self._enforce(now, has_several_passes)

    def _try(self, candidates: list[str], run_pass: RunPass) -> None:
        """Add to the inventory the candidates that change the loss, and those that count passes."""
        inventory, at_start = self._inventory, self._at_start
        present = snapshot_all(inventory, BUFFERS | Kind.LOOSE)

        def loss_without(paths: list[str]) -> Tensor | None:
            inventory.restore(present)
            inventory.restore_loose(at_start, paths)
            inventory.restore(present._replace(loose=None))  # an extra state may set attributes
            return run_pass()

        def keeps_the_loss(paths: list[str]) -> bool:
            return not self._runtime.ranks.is_true_on_any(
                not self._is_same(loss, loss_without(paths))
            )

        def needed_among(paths: list[str], not_needed: list[str]) -> list[str]:
            """Bisect the paths. All that end in `not_needed` have been set back together."""
            if keeps_the_loss(not_needed + paths):
                not_needed += paths
                return []
            if len(paths) == 1:
                return paths
            halves = paths[: len(paths) // 2], paths[len(paths) // 2 :]
            return [path for half in halves for path in needed_among(half, not_needed)]

        try:
            loss = loss_without([])
            if self._runtime.ranks.is_true_on_any(loss is None):
                return
            counters = self._changed_by_a_repeated_pass(run_pass, present)
            inventory.counters.update(set(counters) & set(candidates))
            # If the loss differs although nothing is set back, the trial can show nothing.
            if not keeps_the_loss(candidates) and keeps_the_loss([]):
                inventory.carried.update(needed_among(candidates, []))
        finally:
            inventory.restore(present)

    def _changed_by_a_repeated_pass(self, run_pass: RunPass, present: Any) -> list[str]:
        """Name the attributes that add up, as no cache does.

        A counter may change the loss only later, or change only the gradient, so it is saved too.
        """
        inventory, fingerprints = self._inventory, []
        for is_second in (False, True):
            if is_second:
                run_pass()
            inventory.restore(present._replace(loose=None))
            fingerprints.append(inventory.fingerprints(Kind.LOOSE))
        return self._of_any_rank(_paths(changed(*fingerprints)))

    def _enforce(self, now: Fingerprints, has_several_passes: bool) -> None:
        """Decide what can be saved, and report carried state that breaks a promise."""
        inventory, runtime = self._inventory, self._runtime
        watched = inventory.carried | inventory.counters
        own = {e.path: repr(each) for e, each in now.items() if e.path in watched}
        first, *others = runtime.ranks.all_gather(own)
        differing = {path for theirs in others for path in changed(first, theirs)}
        values = {e.path: value for e, value in inventory.values(Kind.LOOSE).items()}
        objects = set(self._of_any_rank(p for p in watched if not is_plain(values.get(p))))
        # A count without its sum would be worse than neither, so a module's are saved together.
        unsaved_owners = {path.rpartition(".")[0] for path in differing | objects}
        inventory.counters = {
            path for path in inventory.counters if path.rpartition(".")[0] not in unsaved_owners
        }
        self._lost = sorted(inventory.carried & (differing | objects))

        def report(change: Change, paths: Iterable[str]) -> None:
            entries = [Entry(path, Kind.LOOSE) for path in sorted(inventory.carried & set(paths))]
            enforce(change, entries, runtime.notices, is_exact=runtime.options.exact)

        report(Change.BETWEEN_RANKS, differing)
        if has_several_passes:
            rewritten = [path for path, steps in self._steps_that_wrote.items() if steps > 1]
            report(Change.IN_LATER_PASS, self._of_any_rank(rewritten))
        # The audit names the objects that it lists itself.
        if not self._has_load_hook:
            report(Change.IN_TRAINING, objects - _paths(inventory.values(Kind.UNSAVED_ATTRIBUTE)))

    def _is_same(self, loss: Tensor | None, other: Tensor | None) -> bool:
        if loss is None or other is None:
            return False
        is_repeatable = loss.is_cpu or torch.are_deterministic_algorithms_enabled()
        return torch.allclose(loss, other, 0 if is_repeatable else _GPU_ROUNDING, 0, equal_nan=True)

    def _of_any_rank(self, paths: Iterable[str]) -> list[str]:
        return sorted(set().union(*self._runtime.ranks.all_gather(set(paths))))

    def state_dict(self) -> dict[str, list[str]]:
        """Return the paths. The values are saved with the other attributes."""
        inventory = self._inventory
        paths = {"carried": inventory.carried, "counters": inventory.counters, "lost": self._lost}
        state = {name: sorted(each) for name, each in paths.items() if each}
        if self._lost and self._has_load_hook:
            state["lost_fingerprints"] = list(map(self._fingerprint, state["lost"]))
        return state

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        pairs = itertools.zip_longest(state.get("lost", []), state.get("lost_fingerprints", []))
        self._to_be_restored = dict(pairs)
        self._inventory.carried = set(state.get("carried", []))
        self._inventory.counters = set(state.get("counters", []))

    def refuse_lost_state(self) -> None:
        """Stop a continued run that lacks carried state. Call it once all parts are loaded."""
        stored = self._to_be_restored.items()
        lost = self._of_any_rank(path for path, each in stored if each != self._fingerprint(path))
        enforce(Change.LOST, [Entry(path, Kind.LOOSE) for path in lost], self._runtime.notices)

    def _fingerprint(self, path: str) -> str:
        value = self._inventory.values(Kind.LOOSE).get(Entry(path, Kind.LOOSE))
        return repr(sorted(map(repr, fingerprints_within({path: value}).items())))


def _paths(entries: Iterable[Entry]) -> set[str]:
    return {entry.path for entry in entries}
