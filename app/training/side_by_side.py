"""Running a task's passes side by side, and checking that they do not get in each other's way.

A pass that stores a tensor in an attribute, and reads it after a batch norm layer, may find the one
of another pass. So now and then the first pass is run again by itself, with the same statistics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from app.core.batch_norm.module_flags import flags_of_each_pass
from app.core.batch_norm.side_by_side import PassState
from app.core.distributed.precision import HALF_DTYPES
from app.core.fingerprints import is_audited
from app.core.gradients.accumulation import GradientAccumulator
from app.core.loading.batches import MicroBatch
from app.core.nested import map_tensors
from app.core.optional_methods import optional_method
from app.safeguards.inventory import BUFFERS, Kind
from app.safeguards.policy import has_room_for_a_trial
from app.training.model.task_module import loss_or_sum
from app.training.model.wrapped import WrappedModel

RunPass = Callable[[MicroBatch, Any], None]
# Two runs of a pass may differ by these shares of its loss. A trial is never compiled, and a GPU
# may add in any order.
_SAME_KERNELS, _OTHER_KERNELS, _OTHER_HALF_KERNELS = 1e-6, 1e-4, 2e-2


class SideBySidePasses:
    """Runs a rank's passes for `batch_norm=global`. Every rank makes the same calls."""

    def __init__(self, model: WrappedModel) -> None:
        self._model, self._runtime = model, model.runtime
        of_task = optional_method(model.module.task, "states_of_each_pass")
        self._states: list[PassState] = of_task() if of_task else []
        self._gradients = 0  # so far

    def run_passes(self, accumulator: GradientAccumulator, run_pass: RunPass) -> None:
        self._gradients += 1
        states = [*self._states, flags_of_each_pass(self._model.module)]
        if not (is_audited(self._gradients) and self._runtime.notices.safeguards_are_on):
            accumulator.run_passes(run_pass, states)
            return
        module, batch_norm = self._model.module, self._runtime.batch_norm
        first_pass: list[Any] = []
        losses: list[Tensor | None] = []

        def note_and_run(micro_batch: MicroBatch, inputs: Any) -> None:
            if not first_pass:  # the task may change its inputs in place
                first_pass.extend([micro_batch, map_tensors(torch.clone, inputs)])
            run_pass(micro_batch, inputs)

        batch_norm.recorded_sums = sums = list[Tensor]()
        module.on_return = lambda returned: losses.append(loss_or_sum(returned))
        try:
            accumulator.run_passes(note_and_run, states)
        finally:
            batch_norm.recorded_sums = module.on_return = None
        if losses[0] is not None and has_room_for_a_trial(self._model.inventory):
            self._compare(losses[0], sums, *first_pass)

    def _compare(self, loss: Tensor, sums: list[Tensor], *first_pass: Any) -> None:
        model, inventory = self._model, self._model.inventory
        snapshot = inventory.snapshot(
            Kind.LOOSE | Kind.PARAMETER | BUFFERS, inventory.changed_by_forward
        )

        def loss_alone() -> Tensor | None:
            model.buffers.roll_back()
            with self._runtime.batch_norm.replayed(sums):
                return loss_or_sum(model.trial_pass(*first_pass))

        alone = loss_alone()
        # If two runs by itself differ too, the pass has a state of its own, which the audit names.
        is_mixed_up = self._are_close(loss, alone) is False and self._are_close(loss_alone(), alone)
        inventory.restore(snapshot)
        if is_mixed_up:
            self._runtime.notices.stop(
                "batch_norm=global runs a rank's micro-batches side by side, and one of them then "
                "gives a different loss than it does alone. Usually the forward pass stores a "
                "value in an attribute, or by a hook, and reads it after a batch norm layer, when "
                "another micro-batch has replaced it. Return that value instead, or give each "
                "rank one micro-batch.",
                kind=SideBySidePasses,
            )

    def _are_close(self, one: Tensor | None, other: Tensor | None) -> bool | None:
        """Tell whether two losses differ only by rounding, or return None if one is missing."""
        if one is None or other is None:
            return None
        tolerance, runtime = _SAME_KERNELS, self._runtime
        if runtime.device.type == "cuda" or self._model.module.is_compiled:
            is_rough = runtime.precision.name in (*HALF_DTYPES, "tf32")
            tolerance = _OTHER_HALF_KERNELS if is_rough else _OTHER_KERNELS
        return bool(torch.isclose(one, other, rtol=tolerance, atol=0, equal_nan=True))
