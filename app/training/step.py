"""One optimizer step: the gradient of the weighted mean loss over the whole global batch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from app.errors import Refusal
from app.runtime.seeding import derive, seed_all
from app.training.batches import Share
from app.training.gradients import PairwiseSum, RunningSum
from app.training.metrics import Reading
from app.training.optimizer import ScheduledOptimizer
from app.training.session import Session
from app.training.watcher import Watcher


class Stepper:
    def __init__(self, session: Session, watcher: Watcher) -> None:
        self._session = session
        self._runtime = runtime = session.runtime
        self._scaler = runtime.precision.scaler
        self._watcher = watcher
        self.optimizer = ScheduledOptimizer(session.config, session.module)
        self._parameters = list(self.optimizer.parameters.values())
        exact = session.config.exact
        self._sum = PairwiseSum(runtime, self._parameters) if exact else RunningSum(runtime)
        # About the task's weight for one sample; see `_expected_weight`.
        self.weight_unit: float | None = None
        self._is_weighted: bool | None = None

    def step(
        self,
        step: int,
        share: Share,
        batches: Iterator[Any],
        send: Callable[[], None] | None = None,
    ) -> list[Reading] | None:
        """None if the session's micro-batch has shrunk, and the step must be done again.

        What `send` begins to send travels during the last backward pass, and costs no wait.
        """
        session, phase = self._session, self._watcher.phase
        before = session.buffers.copy() if "micro_batch_size" in session.may_shrink else []
        try:
            readings, all_weights = self._passes(share, batches, send)
        except Exception as error:
            self._clear_gradients()
            if not session.shrinks_after(error, "micro_batch_size", share):
                raise
            session.buffers.restore(before)
            return None
        with phase("communication"):
            if session.buffers:
                self._runtime.ranks.broadcast_into(session.buffers.tensors())
            factor: float = self._sum.finish(share.pieces)
            total = math.fsum(all_weights())
        with phase("optimizer"):
            if total:
                self._update(step, factor * share.batch_size * (self.weight_unit or 1) / total)
            self._clear_gradients()
            session.average.update()
        return readings

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _passes(
        self, share: Share, batches: Iterator[Any], send: Callable[[], None] | None
    ) -> tuple[list[Reading], Callable[[], list[float]]]:
        session, buffers = self._session, self._session.buffers
        passes = len(share.micro_batches)
        # Every pass sees the buffers that the step began with, and only the first changes them.
        initial = buffers.copy() if passes > 1 or self._is_weighted is not False else []
        after_first: list[Tensor] = []
        readings: list[Reading] = []
        for number, (micro_batch, batch) in enumerate(
            zip(share.micro_batches, batches, strict=True)
        ):
            if number == 1:
                after_first = buffers.copy()
            if number:
                buffers.restore(initial)
            self._watcher.before_pass(micro_batch, batch)
            with self._runtime.accumulating(self._sum.strategy_waits(number == passes - 1)):
                with self._watcher.phase("forward"):
                    outcome, weight = session.forward(micro_batch, batch)
                self._check_weighting(outcome.weight is not None)
                if self.weight_unit is None:
                    self.weight_unit = self._expected_weight(weight / len(micro_batch.samples))
                if weight:
                    readings.append((weight, outcome.scalars))
                if number == passes - 1:
                    all_weights = self._begin_sharing_weights(readings, share)
                    if send:
                        send()
                with self._watcher.phase("backward"):
                    self._backward(outcome.loss, weight / (share.batch_size * self.weight_unit))
            self._sum.add(micro_batch)
            if initial and not weight:
                buffers.restore(initial)  # what weighs nothing may hold NaN
        if passes > 1:
            buffers.restore(after_first)
        return readings, all_weights

    def _check_weighting(self, is_weighted: bool) -> None:
        """The ranks add up weights only for a task that has them, so they must agree on that."""
        if self._is_weighted is None:
            self._is_weighted = self._runtime.ranks.broadcast(is_weighted)
        if is_weighted != self._is_weighted:
            raise Refusal("the task returns `weight` for some batches only. Return it for all.")

    def _expected_weight(self, weight_per_sample: float) -> float:
        """The total weight is known only after the last pass, so the passes use an estimate.

        Without it, a weight of thousands of tokens would overflow fp16. It comes from the run's
        first micro-batch, and as a power of two it changes no bits in fp32.
        """
        first = self._runtime.ranks.broadcast(weight_per_sample)
        return float(2.0 ** round(math.log2(first))) if first else 1.0

    def _backward(self, loss: Tensor, share_of_batch: float) -> None:
        if share_of_batch != 1:
            loss = loss.float() * share_of_batch
        if not share_of_batch:
            _zero_gradients_from(loss)
        self._runtime.backward(self._scaler.scale(loss))

    def _begin_sharing_weights(
        self, readings: list[Reading], share: Share
    ) -> Callable[[], list[float]]:
        if not self._is_weighted:
            return lambda: [share.batch_size]
        # Each weight travels in a slot of its own, so that the ranks do not round the sum.
        ranks, slots = self._runtime.ranks, len(share.micro_batches)
        weights = [0.0] * slots * ranks.size
        for number, (weight, _) in enumerate(readings):
            weights[ranks.rank * slots + number] = weight
        return ranks.begin_total(weights)

    def _update(self, step: int, factor: float) -> None:
        config, optimizer = self._session.config, self.optimizer.optimizer
        if factor != 1:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        self._watcher.before_update(self._session)
        if config.train.clip_norm is not None:
            self._scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, config.train.clip_norm)
        # Another optimizer may draw noise, and the ranks' last passes left their generators apart.
        if not type(optimizer).__module__.startswith("torch.optim."):
            seed_all(derive(config.seed, "update", step), self._runtime.device)
        self._scaler.step(optimizer)
        self._scaler.update()


def _zero_gradients_from(loss: Tensor) -> None:
    """Make this loss's backward pass add zeros. Multiplying it by 0 would leave NaN as NaN.

    The pass itself must run, because the other ranks wait for its communication.
    """
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            # Nodes that lead nowhere add into a `.grad`, and outlive this pass.
            if node.next_functions:
                node.register_hook(_zeros)


def _zeros(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
