"""Extends the trace of mode=verify by all that happens within one step, for `diff --explain`."""

import itertools
import math
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from app.core.distributed.base import Runtime
from app.core.fingerprints import digest, real_values, tensor_bytes
from app.core.loading.batches import MicroBatch
from app.core.nested import tensors_in
from app.diagnostics.trace import Mark, Record, Tracer
from app.runs.monitoring.metrics import StepMetrics

_NUMBERS_A_ROW, _NUMBERS_A_TENSOR = 32, 1024
MISSING = Mark("missing")

# What a micro-batch has shown of one tensor: its index, whether the tensor has a row for each
# sample, each row's checksum, and each row's sketch.
_Part = tuple[int, bool, list[int], Any]


class StepTracer(Tracer):
    """Traces every step by its hashes, and one step in detail.

    `details` has that step's marks in the order of events, by phrases such as "the output of head".
    """

    def __init__(
        self, module: nn.Module, runtime: Runtime, step: int, watches_modules: bool = True
    ) -> None:
        super().__init__(module, runtime, Record())
        self.details = self.record.details
        self._step, self._watches_modules, self._is_next = step, watches_modules, False
        self._hooks: list[Any] = []
        self._running = threading.local()  # passes may run side by side, each on a thread
        self._parts: dict[str, list[_Part]] = {}
        self._before: dict[str, Tensor] | None = None
        self._modules_called: list[str] = []
        self._updates = 0

    def on_start(self, step: int) -> None:
        self.trace[step, "weights"] = self._weights()
        self._is_next = step + 1 == self._step

    def on_phase(self, name: str) -> None:
        # Leave out recomputed blocks, and the trials of the safeguards.
        self._running.is_in_forward = name == "forward"

    def before_forward(self, micro_batch: MicroBatch, inputs: Any) -> None:
        super().before_forward(micro_batch, inputs)
        if self._is_next and self._before is None:
            self._begin_step()
        is_traced = self._is_next and not micro_batch.is_padding
        self._running.micro_batch = micro_batch if is_traced else None
        self._running.calls, self._running.is_in_forward = Counter(), True
        self._note("the batch", inputs)

    def after_last_backward(self) -> None:
        self._running.micro_batch = None
        if self._is_next:
            self._join_passes()

    def before_update(self) -> None:
        super().before_update()
        if not self._is_next:
            return
        self._join_passes()  # under manual optimization, the pass is still under way
        for name, parameter in self._in_backward_order():
            gradient = parameter.grad
            mark = MISSING if gradient is None else _mark_of(self._whole(gradient))
            self.details[f"the gradient of {name}{self._suffix}"] = mark
        self._updates += 1

    def on_step(self, metrics: StepMetrics) -> None:
        super().on_step(metrics)
        if self._is_next:
            self._end_step(metrics)
        # The values of all steps would fill the memory.
        self.trace[metrics.step, "gradient"] = Mark(self.trace[metrics.step, "gradient"].digest)
        self._is_next = metrics.step + 1 == self._step

    @property
    def _suffix(self) -> str:
        return f", in update {self._updates + 1}" if self._updates else ""

    def _begin_step(self) -> None:
        self._before = self._state()
        for name, tensor in self._before.items():
            self.details[f"the value of {name} before the step"] = _mark_of(tensor)
        for path, module in self._module.named_modules() if self._watches_modules else ():
            if path:
                name = _short(path)
                before, after = partial(self._before_call, name), partial(self._after_call, name)
                self._hooks.append(module.register_forward_pre_hook(before, with_kwargs=True))
                self._hooks.append(module.register_forward_hook(after))

    def _end_step(self, metrics: StepMetrics) -> None:
        for hook in self._hooks:
            hook.remove()
        details, later = self.details, {}
        for what in [each for each in details if each.startswith("the gradient")]:
            later[what] = details.pop(what)
        details["the loss"] = self.trace[metrics.step, "loss"]
        details |= later
        for name, rate in metrics.lrs.items():
            what = f"the learning rate of {name}" if name else "the learning rate"
            details[what] = Mark(repr(rate), np.array([rate or 0.0]))
        assert self._before is not None
        for name, tensor in self._state().items():
            change = _mark_of(real_values(tensor).double() - real_values(self._before[name]))
            details[f"the update of {name}"] = change
        self._before = {}

    def _before_call(self, name: str, _: nn.Module, arguments: Any, keywords: Any) -> None:
        self._modules_called.append(name)
        self._note(f"the input of {name}", [arguments, keywords])

    def _after_call(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        self._note(f"the output of {name}", output)

    def _note(self, what: str, value: Any) -> None:
        """Keep a summary of each tensor in `value`, if a traced forward pass is under way."""
        micro_batch = getattr(self._running, "micro_batch", None)
        if micro_batch is None or not self._running.is_in_forward:
            return
        self._running.calls[what] += 1
        if self._running.calls[what] > 1:
            what += f", in its call {self._running.calls[what]}"
        for number, tensor in enumerate(tensors_in(value), 1):
            values = real_values(tensor)
            has_rows = values.shape[:1] == (len(micro_batch.samples),)
            rows = (values if has_rows else values[None]).cpu()
            checksums = [zlib.crc32(tensor_bytes(row)) for row in rows]
            part = (micro_batch.index, has_rows, checksums, _sketch(rows, _NUMBERS_A_ROW))
            name = what if number == 1 else f"{what} (tensor {number})"
            self._parts.setdefault(name + self._suffix, []).append(part)

    def _join_passes(self) -> None:
        """Make a mark of each tensor over the whole batch. It is a collective."""
        of_ranks, self._parts = self._runtime.ranks.all_gather(self._parts), {}
        for what in dict.fromkeys(itertools.chain(*of_ranks)):
            parts = sorted(itertools.chain(*(each.get(what, []) for each in of_ranks)), key=_index)
            checksums = [checksum for _, _, own, _ in parts for checksum in own]
            values = np.concatenate([sketch.reshape(-1) for *_, sketch in parts])
            # Only a tensor with a row for each sample is the same however the batch is cut.
            cut = None if all(has_rows for _, has_rows, _, _ in parts) else len(parts)
            self.details[what] = Mark(digest(checksums), values, cut)

    def _in_backward_order(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parameters about as a backward pass reaches them, and alike on all ranks."""
        called = self._runtime.ranks.broadcast(self._modules_called)
        last_call = {name: number for number, name in enumerate(called)}
        named = list(self._module.named_parameters())
        named.sort(key=lambda pair: last_call.get(_short(pair[0].rpartition(".")[0]), -1))
        return ((_short(name), parameter) for name, parameter in reversed(named))

    def _state(self) -> dict[str, Tensor]:
        state = self._module.state_dict().items()
        return {_short(n): self._whole(value) for n, value in state if isinstance(value, Tensor)}

    def _whole(self, tensor: Tensor) -> Tensor:
        return self._runtime.full_tensor(tensor).detach().to_dense().to("cpu", copy=True)


def _index(part: _Part) -> int:
    return part[0]


def _short(path: str) -> str:
    return "the model" if path == "model" else path.removeprefix("model.")


def _mark_of(tensor: Tensor) -> Mark:
    return Mark(digest(tensor), _sketch(real_values(tensor)[None], _NUMBERS_A_TENSOR)[0])


def _sketch(rows: Tensor, width: int) -> Any:
    """Reduce each row to at most `width` numbers, with about the same distances between rows.

    Each is a sum of some of the row's numbers with fixed, random signs. Unlike a sample, that shows
    a difference in a single place. Numbers that are not finite, as in a mask, count as zeros.
    """
    flat = rows.reshape(len(rows), -1).double().nan_to_num(0, 0, 0)
    if flat.shape[1] > width:
        flat = nn.functional.pad(flat, (0, -flat.shape[1] % width))
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, flat.shape[1:], generator=generator) * 2 - 1
        flat = (flat * signs).view(len(rows), math.ceil(flat.shape[1] / width), width).sum(1)
    return flat.numpy()
