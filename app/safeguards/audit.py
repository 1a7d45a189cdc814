"""Looking for changes of state that a resume, or another number of ranks, would not repeat.

Reading all weights takes time, so it is done in the first steps, now and then afterwards, and
before anything is scored or saved. Such a step waits for a GPU once, at its end: fingerprints are
taken as the step goes, and comparing them is deferred until then.
"""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.core.fingerprints import Fingerprint, changed, changed_in_both, is_audited
from app.core.loading.batches import MicroBatch
from app.core.nested import map_tensors
from app.errors import Failure
from app.safeguards.carried import CarriedState, RunPass
from app.safeguards.inventory import Entry, Fingerprints, Inventory, Kind, max_norm_embeddings
from app.safeguards.policy import Change, enforce


class Audit:
    """Watches the model and the task during training, and applies the policy to what changes.

    Every rank must make the same calls. The steps are not audited until `start` is called.
    """

    def __init__(
        self,
        inventory: Inventory,
        carried: CarriedState,
        optimizers: list[Any],
        trial_loss: Callable[[MicroBatch, Any], Tensor | None],
    ) -> None:
        """Watch the inventory, in a run that has these `optimizers`.

        `trial_loss` runs a micro-batch again, and returns its loss.
        """
        self._inventory, self._runtime, self._carried = inventory, inventory.runtime, carried
        self._optimizers, self._trial_loss = optimizers, trial_loss
        self._run_pass: RunPass | None = None  # runs the latest audited micro-batch again
        self._frozen = {n: p for n, p in inventory.parameters.items() if not p.requires_grad}
        self._shapes = inventory.shapes()
        self._is_on = False
        self._steps = 0  # since `start`
        # The number of passes for the current gradient, and the most for any gradient so far.
        self._passes = self._most_passes = 0
        self._has_ended_a_pass = False
        # An audited step puts the parameters' fingerprints here, before its first two passes.
        self._before_passes: list[Fingerprints] = []
        self._written_buffers: list[Entry] = []
        self._unsaved_parameters: Fingerprints = {}
        self._unsaved_attributes: Fingerprints = {}

    def start(self, step: int) -> None:
        """Begin to audit, once the state has been loaded from any checkpoint."""
        self._is_on, self._step = self._runtime.notices.safeguards_are_on, step
        self._frozen_at_last_check = self._inventory.fingerprints(Kind.PARAMETER, self._frozen)
        self._buffers_at_last_check = self._inventory.fingerprints(Kind.BUFFER)
        self._not_finite_at_start = set(self._not_finite())

    def before_forward(self, micro_batch: MicroBatch, inputs: Any) -> None:
        self._passes += 1
        self._has_ended_a_pass &= self._passes > 1
        if self._is_on and self._passes <= 2 and is_audited(self._steps + 1):
            self._before_passes.append(self._inventory.fingerprints(Kind.PARAMETER))
            self._buffers_before_pass = self._inventory.fingerprints(Kind.BUFFER)
            if self._passes == 1:
                self._loose_before_passes = self._inventory.fingerprints(Kind.LOOSE)
                # The task may change its inputs in place.
                self._run_pass = partial(
                    self._trial_loss, micro_batch, map_tensors(torch.clone, inputs)
                )

    def after_forward(self) -> None:
        """Note the buffers that the task's call has written. Any `batch_loss` comes after this."""
        # Passes that run side by side have all begun by the time that the first one ends.
        is_first, self._has_ended_a_pass = not self._has_ended_a_pass, True
        if is_first and self._before_passes:
            now = self._inventory.fingerprints(Kind.BUFFER)
            self._runtime.defer(partial(self._note_buffers, self._buffers_before_pass, now))

    def after_last_backward(self) -> None:
        self._passes, self._most_passes = 0, max(self._passes, self._most_passes)
        if not self._is_on:
            return
        if unfrozen := [name for name, p in self._frozen.items() if p.requires_grad]:
            self._enforce(Change.UNFROZEN, _parameter_entries(unfrozen), step=self._step + 1)
        if self._before_passes:
            now = self._inventory.fingerprints(Kind.PARAMETER)
            # A constraint, such as a clamp, changes nothing when a second pass applies it again.
            before_first, before_second, *_ = [*self._before_passes, now]
            self._runtime.defer(partial(self._note_parameters, before_first, before_second, now))
            loose = self._inventory.fingerprints(Kind.LOOSE)
            self._runtime.defer(
                partial(self._carried.note_writes, self._loose_before_passes, loose)
            )
            self._before_passes = []

    def after_step(self, step: int) -> None:
        self._step, self._steps = step, self._steps + 1
        if self._is_on and is_audited(self._steps):
            self._check()

    def check_state(self) -> None:
        """Check everything, before the weights are scored or saved."""
        if self._is_on:
            self._check()
        else:
            self._runtime.synchronize()
        if broken := [path for path in self._not_finite() if path not in self._not_finite_at_start]:
            raise Failure(
                f"error: {broken[0]} is not finite after step {self._step}, so nothing more is "
                "stored. Try a lower optimizer.lr, or look at the optimizer's settings."
            )

    def _check(self) -> None:
        """Compare all state with what was seen before, and across ranks. It waits for the GPU."""
        inventory, is_distributed = self._inventory, self._runtime.ranks.size > 1
        self._enforce(Change.RESHAPED, changed(self._shapes, inventory.shapes()))
        now = dict(inventory.module.named_parameters())
        replaced = [name for name, p in now.items() if p is not inventory.parameters.get(name, p)]
        self._enforce(Change.REPLACED, _parameter_entries(replaced))
        if not inventory.has_hooks:  # hooks may write wherever they like
            self._look_for_writes_since_last_check()
        self._look_for_unsaved_state()
        if is_distributed:
            self._runtime.defer(partial(self._compare_ranks, self._replicated_state()))
        loose = inventory.fingerprints(Kind.LOOSE)
        self._runtime.synchronize()
        if self._run_pass:
            self._carried.check(loose, self._run_pass, self._most_passes > 1)
        if self._most_passes > 1 or is_distributed:
            self._enforce(Change.IN_LATER_PASS, self._written_buffers)
        self._written_buffers = []

    def _enforce(self, change: Change, entries: Iterable[Entry], **details: Any) -> None:
        enforce(change, entries, self._runtime.notices, **details)

    def _look_for_writes_since_last_check(self) -> None:
        """Find rare writes to frozen parameters and to buffers, which the audited steps miss.

        The task has no hooks, so only a forward or backward pass can have made them.
        """
        frozen = self._inventory.fingerprints(Kind.PARAMETER, self._frozen)
        buffers = self._inventory.fingerprints(Kind.BUFFER)
        before = self._frozen_at_last_check
        before_later_passes = before if self._most_passes > 1 else frozen
        self._runtime.defer(partial(self._note_parameters, before, before_later_passes, frozen))
        self._runtime.defer(partial(self._note_buffers, self._buffers_at_last_check, buffers))
        self._frozen_at_last_check, self._buffers_at_last_check = frozen, buffers

    def _note_buffers(self, before: Fingerprints, after: Fingerprints) -> None:
        self._written_buffers += changed(before, after)

    def _note_parameters(
        self, before: Fingerprints, before_later_passes: Fingerprints, after: Fingerprints
    ) -> None:
        """Note the parameters that a forward pass changes, such as a momentum copy."""
        self._inventory.changed_by_forward |= {entry.path for entry in changed(before, after)}
        by_later_passes = {entry.path for entry in changed(before_later_passes, after)}
        # Each pass renormalises the rows that it looks up, which one pass would do as well.
        by_later_passes -= set(max_norm_embeddings(self._inventory.module))
        entries = _parameter_entries(sorted(by_later_passes))
        self._enforce(Change.IN_LATER_PASS, entries, passes=self._most_passes)

    def _look_for_unsaved_state(self) -> None:
        """Apply the policy to state that changes in training, but that no checkpoint holds."""
        inventory = self._inventory
        for entry, optimizer in inventory.values(Kind.UNSAVED_OPTIMIZER).items():
            # A wrapper such as Lookahead shares its groups with the optimizer within.
            if not any(optimizer.param_groups is own.param_groups for own in self._optimizers):
                trained = [n for n, p in inventory.parameters.items() if p in optimizer.state]
                for_parameter = f" for {trained[0]}" if trained else ""
                self._enforce(Change.IN_TRAINING, [entry], for_parameter=for_parameter)
        unregistered = inventory.values(Kind.UNSAVED_PARAMETER)
        parameters: Fingerprints = {entry: Fingerprint(p) for entry, p in unregistered.items()}
        attributes = inventory.fingerprints(Kind.UNSAVED_ATTRIBUTE)
        self._runtime.defer(partial(self._compare_unsaved_state, parameters, attributes))
        with_gradient = [entry for entry, p in unregistered.items() if p.grad is not None]
        self._enforce(Change.GOT_GRADIENT, with_gradient[:1])

    def _compare_unsaved_state(self, parameters: Fingerprints, attributes: Fingerprints) -> None:
        entries = changed_in_both(self._unsaved_parameters, parameters)
        entries += changed(self._unsaved_attributes or attributes, attributes)
        self._unsaved_parameters |= parameters
        self._unsaved_attributes = attributes
        self._enforce(Change.IN_TRAINING, entries)

    def _replicated_state(self) -> Fingerprints:
        """Take fingerprints of what every rank must hold alike."""
        inventory, is_sharded = self._inventory, self._runtime.is_sharded_by_rows
        whole = [name for name, p in inventory.parameters.items() if not is_sharded(p)]
        fingerprints = inventory.fingerprints(Kind.PARAMETER, whole)
        if inventory.has_hooks:  # hooks may write after rank 0 has sent its buffers
            fingerprints |= inventory.fingerprints(Kind.BUFFER | Kind.TASK_ATTRIBUTE)
        return fingerprints

    def _compare_ranks(self, fingerprints: Fingerprints) -> None:
        """Apply the policy to each entry that differs from rank 0's. It is a collective."""
        own = {entry: repr(fingerprint) for entry, fingerprint in fingerprints.items()}
        if self._runtime.ranks.agree([zlib.crc32(repr(own).encode())]):
            return
        first, *others = self._runtime.ranks.all_gather(own)
        for rank, theirs in enumerate(others, 1):
            self._enforce(Change.BETWEEN_RANKS, changed(first, theirs), rank=rank, step=self._step)

    @torch.no_grad()
    def _not_finite(self) -> list[str]:
        """Name the parameters and norm statistics that are not finite.

        Other buffers are left out, since a mask may hold infinities on purpose.
        """
        values = self._inventory.values(Kind.PARAMETER | Kind.NORM_STATISTIC)
        tensors = {entry.path: v for entry, v in values.items() if isinstance(v, Tensor)}
        are_finite = [self._runtime.to_local(each).isfinite().all() for each in tensors.values()]
        verdicts = zip(tensors, torch.stack(are_finite).tolist(), strict=True)
        return [path for path, is_finite in verdicts if not is_finite]


def _parameter_entries(names: Iterable[str]) -> list[Entry]:
    return [Entry(name, Kind.PARAMETER) for name in names]
