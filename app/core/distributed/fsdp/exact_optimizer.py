"""Making sure that an optimizer updates a shard with the same bits as the whole tensor.

exact=true needs that under FSDP. A fused optimizer gets padded shards, and any other is tested.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from app.core.distributed.base import Runtime
from app.core.optional_methods import optional_method
from app.errors import Refusal

_SIMD_WIDTH = 64  # in numbers; a multiple of every processor's real width
_TRIAL_SHAPE, _TRIAL_SLICE_ROWS, _TRIAL_STEPS = (131, 129), 45, 7


@contextmanager
def on_aligned_rows(optimizer: Optimizer, runtime: Runtime) -> Iterator[None]:
    """Give a fused optimizer padded, plain tensors in place of sharded ones, within the block.

    On a CPU, its kernel rounds a tensor's last few numbers, which do not fill a SIMD vector,
    differently from the rest. So a rank's rows are padded to begin and end where the whole tensor's
    vectors do.
    """
    state, groups = optimizer.state, [group["params"] for group in optimizer.param_groups]
    trained = [p for group in groups for p in group if p.grad is not None]
    paddings = {p: _ShardPadding(p, runtime) for p in trained if runtime.is_sharded_by_rows(p)}
    stand_ins = {p: paddings[p].pad(p) if p in paddings else p for p in trained}
    optimizer.state = defaultdict(dict, {stand_ins[p]: state[p] for p in trained})
    for parameter, padding in paddings.items():
        stand_ins[parameter].grad = padding.pad(parameter.grad)
        optimizer.state[stand_ins[parameter]] = {
            k: padding.pad(v) for k, v in state[parameter].items()
        }
    for group, parameters in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [stand_ins[p] for p in parameters if p in stand_ins]
    try:
        yield
        for parameter, padding in paddings.items():
            padding.unpad(stand_ins[parameter], parameter)
            for key, value in optimizer.state[stand_ins[parameter]].items():
                state[parameter][key] = padding.unpad(value, state[parameter].get(key))
    finally:
        optimizer.state = state
        for group, parameters in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = parameters


class _ShardPadding:
    """Pads and unpads this rank's rows of a parameter, of its gradient and of its optimizer state.

    The rows of a large model usually need no padding, and are then not copied.
    """

    def __init__(self, parameter: Tensor, runtime: Runtime) -> None:
        self._parameter, self._runtime = parameter, runtime
        rows, width = runtime.own_rows(parameter.shape[0]), parameter.shape[1:].numel()
        start, stop = rows.start * width, rows.stop * width
        self._padding = start % _SIMD_WIDTH, min(-stop % _SIMD_WIDTH, parameter.numel() - stop)
        self._own = slice(self._padding[0], self._padding[0] + stop - start)

    @torch.no_grad()
    def pad(self, value: Any) -> Any:
        """Return this rank's rows of a sharded tensor, flat and padded. Leave other values."""
        if not self._runtime.is_sharded_by_rows(value):
            return value
        flat = self._runtime.to_local(value).detach().view(-1)
        return functional.pad(flat, self._padding) if any(self._padding) else flat

    @torch.no_grad()
    def unpad(self, stepped: Any, before: Any) -> Any:
        """Write the updated rows back into the sharded tensor `before`, and return that.

        `before` is None for state that this step has created, which gets a new sharded tensor.
        """
        if not getattr(stepped, "ndim", 0):
            return stepped
        if before is None:
            return self._runtime.from_own_rows(stepped[self._own].clone(), self._parameter.shape)
        if any(self._padding):
            self._runtime.to_local(before).view(-1).copy_(stepped[self._own])
        return before


def require_same_bits_by_rows(optimizer: Optimizer, make: Callable[..., Any] | None) -> None:
    """Refuse an optimizer that updates slices of rows differently from the whole tensor.

    This tries the settings of each parameter group on a small tensor, and is meant for optimizers
    that are not fused. `make` builds another optimizer of the same kind.
    """
    if make is None:
        taken = inspect.signature(type(optimizer)).parameters
        make = partial(
            type(optimizer), **{k: v for k, v in optimizer.defaults.items() if k in taken}
        )
    trials: dict[str, Any] = {}
    for group in optimizer.param_groups:
        settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        settings["lr"] = settings.get("lr") or 0.01  # a warm-up may have set it to 0
        trials |= {repr([settings, p.dtype]): (settings, p.dtype) for p in group["params"]}
    for settings, dtype in trials.values():
        try:
            whole = _run_trial(make, settings, dtype, _TRIAL_SHAPE[0])
            sliced = _run_trial(make, settings, dtype, _TRIAL_SLICE_ROWS)
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            finding = f"fails when it is tried on a small test tensor ({first_line})"
        else:
            if whole.equal(sliced):
                continue
            finding = "updates a slice of rows differently from the whole tensor"
        raise Refusal(
            f"{type(optimizer).__name__} {finding}, so exact=true cannot run it under FSDP. Use "
            "strategy=ddp, or an optimizer that updates each element independently, such as AdamW."
        )


def _run_trial(make: Callable[..., Any], settings: dict[str, Any], dtype: Any, rows: int) -> Tensor:
    """Return a fixed random tensor after a few steps, with one optimizer for each `rows` rows."""
    generator = torch.Generator().manual_seed(0)
    first, *gradients = torch.randn(1 + _TRIAL_STEPS, *_TRIAL_SHAPE, generator=generator).to(dtype)
    parameters = [nn.Parameter(part.clone()) for part in first.split(rows)]
    for number, parameter in enumerate(parameters):
        optimizer = make([settings | {"params": [parameter]}])
        if train := optional_method(optimizer, "train"):
            train()
        for gradient in gradients:
            parameter.grad = gradient.split(rows)[number].clone()
            optimizer.step()
    return torch.cat([parameter.detach() for parameter in parameters])
