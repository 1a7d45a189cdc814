"""Undoing what an evaluation writes, so that results do not depend on how often a run validates."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from app.core.fingerprints import changed
from app.safeguards.inventory import Inventory, Kind
from app.safeguards.policy import Change, enforce, kinds_rolled_back

_CHEAP_TO_COPY_BYTES = 2**28


@contextmanager
def undoing_evaluation(inventory: Inventory) -> Iterator[None]:
    """After the block, restore all state that the policy does not let an evaluation change.

    Of a large model, only the parameters that are likely to change are copied. If another one does
    change, a run that trains is stopped.
    """
    runtime, parameters = inventory.runtime, inventory.parameters
    is_small = sum(runtime.to_local(p).nbytes for p in parameters.values()) < _CHEAP_TO_COPY_BYTES
    is_checked = not is_small and runtime.options.trains
    before = inventory.fingerprints(Kind.PARAMETER) if is_checked else {}
    copied = parameters if is_small else _likely_to_change(inventory)
    snapshot = inventory.snapshot(kinds_rolled_back(Change.IN_EVALUATION), copied)
    try:
        yield
    finally:
        inventory.restore(snapshot)
    if is_checked:
        after = inventory.fingerprints(Kind.PARAMETER)
        enforce(Change.AFTER_EVALUATION, changed(before, after), runtime.notices)


def _likely_to_change(inventory: Inventory) -> set[str]:
    """Name the parameters that a forward pass writes, or that `eval()` may merge, as in LoRA."""
    mergers = [m for m in inventory.module.modules() if type(m).train is not nn.Module.train]
    merged = {parameter for module in mergers for parameter in module.parameters(recurse=False)}
    names = {name for name, parameter in inventory.parameters.items() if parameter in merged}
    return names | inventory.written_parameters
