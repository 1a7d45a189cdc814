"""A loss over the whole global batch, such as a contrastive one: the task's `batch_loss`.

This is gradient caching (Gao et al. 2021). "Rows" are the task's `outputs`, such as embeddings,
which have a row for each sample. A rank first computes the rows of all its micro-batches but the
first, and keeps no activations. The first micro-batch's pass then joins the rows of all ranks and
computes the loss. Its backward pass also gives the gradient of each kept row, which a second pass
of that row's micro-batch carries on into the model.
"""

import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from app.core.distributed.rows import all_gather_rows
from app.core.fingerprints import is_audited
from app.core.gradients.autograd import make_backward_reach_only
from app.core.loading.batches import LocalBatch, MicroBatch
from app.core.means import PassMetrics
from app.core.seeding import seed_all
from app.errors import Refusal
from app.training.model.task_module import Rows, TaskOutput, checked_rows, scalars_of
from app.training.model.wrapped import WrappedModel

# Two passes' rows may differ by this share of their norm, which is well above the rounding of half
# precision.
_TOLERANCE = 0.05


class BatchLoss:
    """Runs the passes over one batch. Their gradients are to be added up, not averaged."""

    def __init__(
        self,
        model: WrappedModel,
        batch: LocalBatch,
        after_rows: Callable[[], None] = lambda: None,
        is_side_by_side: bool = False,
    ) -> None:
        """Compute and keep the rows of all this rank's micro-batches but the first.

        `after_rows` is called between the first micro-batch's rows and the task's `batch_loss`.
        Passes that run side by side all wait for that loss, and so none has to run twice.
        """
        self._model, self._module, self._batch = model, model.module, batch
        self._runtime, self._ranks = model.runtime, model.runtime.ranks
        self._after_rows, self._is_side_by_side = after_rows, is_side_by_side
        self._metrics: list[PassMetrics] = []  # of the micro-batches whose rows are kept
        self._kept: dict[int, Rows] = {}  # by the micro-batch's index
        # Without gradients torch may pick other kernels, and then the bits would depend on the
        # number of ranks. But FSDP expects a backward pass after each forward pass with gradients.
        has_gradients = torch.is_grad_enabled() and not self._runtime.needs_backward_after_forward
        for micro_batch, inputs in () if is_side_by_side else itertools.islice(batch, 1, None):
            shared = self._runtime.batch_norm.shared(batch, micro_batch)
            with (
                self._runtime.no_sync(True),
                torch.set_grad_enabled(has_gradients),
                shared if self._module.training else nullcontext(),
            ):
                model.call(micro_batch.seed, self._first_pass, micro_batch, inputs)
            model.buffers.roll_back()

    def forward(self, micro_batch: MicroBatch, inputs: Any) -> TaskOutput:
        """Run one pass. The first micro-batch's pass returns the metrics and outputs of all."""
        is_first = micro_batch is self._batch.micro_batches[0]
        run = self._whole_loss if is_first else self._second_pass
        output: TaskOutput = self._model.call(micro_batch.seed, run, micro_batch, inputs)
        return output

    def _first_pass(self, micro_batch: MicroBatch, inputs: Any) -> TaskOutput:
        rows, _ = self._rows(micro_batch, inputs, keeps=True)
        return TaskOutput(_sum_of(list(rows.values())), None, [], {})

    def _keep(self, micro_batch: MicroBatch, rows: Rows, scalars: dict[str, Any]) -> None:
        self._metrics += self._module.metrics_of(micro_batch, None, scalars)
        if not micro_batch.is_padding:
            # Copy the rows, because a view would keep its whole activation alive.
            self._kept[micro_batch.index] = {n: t.detach().clone() for n, t in rows.items()}

    def _whole_loss(self, micro_batch: MicroBatch, inputs: Any) -> TaskOutput:
        """Run the first micro-batch, join all ranks' rows, and call the task's `batch_loss`."""
        module = self._module
        rows, scalars = self._rows(micro_batch, inputs)
        self._after_rows()
        metrics = module.metrics_of(micro_batch, None, scalars) + self._metrics
        if micro_batch.is_padding:
            rows = {name: tensor[:0] for name, tensor in rows.items()}
        joined = self._joined(rows, micro_batch.index)
        ends = [tensor.grad_fn for tensor in joined.values() if tensor.grad_fn]
        outputs = {} if module.training else dict(joined)

        seed_all(self._model.seed_for_update(self._batch.seed), self._runtime.device)
        with self._runtime.batch_norm.paused():
            returned = module.call_batch_loss(joined)
        loss, weight, scalars, _ = module.read_returned(returned, "the task's batch_loss")
        if weight is not None:
            raise Refusal("batch_loss sees the whole batch, so it returns no `weight`. Remove it.")
        loss = loss.clone()
        if self._ranks.is_main:
            metrics.append(PassMetrics(self._batch.global_size, scalars))
        elif loss.requires_grad:
            # Only rank 0 adds the gradient of parameters that `batch_loss` uses directly, such as a
            # temperature. Otherwise it would count once for each rank.
            make_backward_reach_only(loss, ends)
        return TaskOutput(loss, 1, metrics, outputs)

    def _joined(self, first: Rows, index: int) -> Rows:
        """Gather the rows of the global batch. Gradients flow back to this rank's own rows."""
        own = {index: first} | self._kept
        for name in [name for name, tensor in first.items() if tensor.requires_grad]:
            # Make the gradient contiguous, as in a second pass. Otherwise the choice of kernels
            # could depend on the number of ranks.
            first[name] = first[name].clone()
            first[name].register_hook(_contiguous_copy)
            for kept in self._kept.values():
                kept.get(name, first[name]).requires_grad_()
        return all_gather_rows(own, self._ranks)

    def _second_pass(self, micro_batch: MicroBatch, inputs: Any) -> TaskOutput:
        """Run a micro-batch again, so that its backward pass starts from the cached gradients."""
        # Side by side, this pass waits in here until the first one has gone back through the loss.
        rows, _ = self._rows(micro_batch, inputs, keeps=self._is_side_by_side)
        kept = {} if micro_batch.is_padding else self._kept.pop(micro_batch.index)
        if kept and is_audited(self._module.progress.step + 1) and not self._is_side_by_side:
            for name in kept:
                self._compare_passes(name, kept[name], rows[name])
        ends = []
        for name, tensor in rows.items():
            gradient = kept[name].grad if kept else torch.zeros_like(tensor)
            if tensor.requires_grad and gradient is not None:
                ends.append(tensor.clone())
                ends[-1].register_hook(lambda _, cached=gradient: _contiguous_copy(cached))
        if not ends:  # only parameters that `batch_loss` uses directly are trained
            return TaskOutput(self._module.stand_in_for_constant_loss(0), 0, [], {})
        return TaskOutput(_sum_of(ends), 1, [], {})

    @torch.no_grad()
    def _compare_passes(self, name: str, first: Tensor, second: Tensor) -> None:
        """Stop the run, at the next sync, if a second pass gave other rows than the first."""
        is_far = (first.float() - second.float()).norm() > _TOLERANCE * first.float().norm()
        self._refuse_later_if(
            is_far,
            f"the task's outputs['{name}'] differ when a micro-batch is run a second time, so "
            "batch_loss would get a wrong gradient. Draw random numbers from torch, np.random "
            "or random, and keep no other state in the call; or give each rank one micro-batch.",
        )
        if self._runtime.options.exact and self._runtime.needs_backward_after_forward:
            self._refuse_later_if(
                (first != second).any(),
                f"the task's outputs['{name}'] are rounded differently in the pass without "
                "gradients that FSDP needs for batch_loss, so exact=true cannot hold. Give each "
                "rank one micro-batch, or use strategy=ddp.",
            )

    def _refuse_later_if(self, flag: Tensor, message: str) -> None:
        on_host = flag.to("cpu", non_blocking=True)

        def check() -> None:
            if on_host:
                raise Refusal(message)

        self._runtime.defer(check)

    def _rows(
        self, micro_batch: MicroBatch, inputs: Any, keeps: bool = False
    ) -> tuple[Rows, dict[str, Any]]:
        """Call the task, and return its checked `outputs` and its metrics. It may keep them too."""
        returned = self._module.call_task(inputs, micro_batch)
        returned = dict(returned) if isinstance(returned, Mapping) else {"outputs": returned}
        if unused := returned.keys() & {"loss", "weight"}:
            name = min(unused)
            raise Refusal(
                f"the task has batch_loss, so the `{name}` of its call would not be used. Put each "
                "sample's terms in `outputs`, and add them up in batch_loss. If batch_loss is only "
                "a helper of yours, rename it."
            )
        if "outputs" not in returned:
            returned = {"outputs": returned}
        rows, count = checked_rows(returned.pop("outputs")), len(micro_batch.samples)
        for name, tensor in rows.items():
            if len(tensor) != count:
                raise Refusal(
                    f"the task's outputs['{name}'] has {len(tensor)} rows for {count} samples. "
                    "Give it a row for each sample: put two views under two names, or stack them "
                    "along the second dimension."
                )
        scalars = scalars_of(returned)
        if keeps:
            self._keep(micro_batch, rows, scalars)
        self._runtime.batch_norm.end_forward(list(rows.values()))
        return rows, scalars


def _sum_of(tensors: list[Tensor]) -> Tensor:
    """Return a scalar whose backward pass reaches all these tensors. Its value is not used."""
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors if tensor.requires_grad]
    return torch.stack(sums).sum() if sums else torch.zeros(())


def _contiguous_copy(gradient: Tensor) -> Tensor:
    return gradient.clone(memory_format=torch.contiguous_format)
