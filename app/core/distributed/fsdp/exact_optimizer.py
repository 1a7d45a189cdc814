"""Under exact=true and FSDP, an optimizer must give a rank's rows the bits of the whole tensor."""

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

_VECTOR = 64  # numbers; a multiple of any processor's
_TRIAL_SHAPE, _TRIAL_STEPS = (131, 129), 7


@contextmanager
def on_aligned_rows(optimizer: Optimizer, runtime: Runtime) -> Iterator[None]:
    """Within, a fused optimizer has plain tensors in place of sharded ones.

    On a CPU it rounds a tensor's last few numbers, which fill no vector, otherwise than the rest.
    So a rank's rows are padded to begin and end where the whole tensor's vectors do.
    """
    state, groups = optimizer.state, [group["params"] for group in optimizer.param_groups]
    trained = [p for group in groups for p in group if p.grad is not None]
    windows = {p: _Window(p, runtime) for p in trained if runtime.is_sharded_by_rows(p)}
    stand_ins = {p: windows[p].open(p) if p in windows else p for p in trained}
    optimizer.state = defaultdict(dict, {stand_ins[p]: state[p] for p in trained})
    for parameter, window in windows.items():
        stand_ins[parameter].grad = window.open(parameter.grad)
        optimizer.state[stand_ins[parameter]] = {
            k: window.open(v) for k, v in state[parameter].items()
        }
    for group, parameters in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [stand_ins[p] for p in parameters if p in stand_ins]
    try:
        yield
        for parameter, window in windows.items():
            window.close(stand_ins[parameter], parameter)
            for key, value in optimizer.state[stand_ins[parameter]].items():
                state[parameter][key] = window.close(value, state[parameter].get(key))
    finally:
        optimizer.state = state
        for group, parameters in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = parameters


class _Window:
    """A parameter's rows with their padding. A large model's usually need none, and no copy."""

    def __init__(self, parameter: Tensor, runtime: Runtime) -> None:
        self._parameter, self._runtime = parameter, runtime
        rows, width = runtime.own_rows(parameter.shape[0]), parameter.shape[1:].numel()
        start, stop = rows.start * width, rows.stop * width
        self._padding = start % _VECTOR, min(-stop % _VECTOR, parameter.numel() - stop)
        self._own = slice(self._padding[0], self._padding[0] + stop - start)

    @torch.no_grad()
    def open(self, value: Any) -> Any:
        if not self._runtime.is_sharded_by_rows(value):
            return value
        flat = self._runtime.to_local(value).detach().view(-1)
        return functional.pad(flat, self._padding) if any(self._padding) else flat

    @torch.no_grad()
    def close(self, stepped: Any, before: Any) -> Any:
        """`before` is None for state that this step has made."""
        if not getattr(stepped, "ndim", 0):
            return stepped
        if before is None:
            return self._runtime.from_own_rows(stepped[self._own].clone(), self._parameter.shape)
        if any(self._padding):
            self._runtime.to_local(before).view(-1).copy_(stepped[self._own])
        return before


def require_same_bits_by_rows(optimizer: Optimizer, make: Callable[..., Any] | None) -> None:
    """For one that is not fused, by a trial of each group's settings. `make` builds another."""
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
            whole, cut = (_trained(make, settings, dtype, rows) for rows in (_TRIAL_SHAPE[0], 45))
        except Exception as error:
            finding = f"cannot be tried on a tensor of its own ({str(error).partition(chr(10))[0]})"
        else:
            if whole.equal(cut):
                continue
            finding = "updates a slice of rows otherwise than the whole tensor"
        raise Refusal(
            f"{type(optimizer).__name__} {finding}, so exact=true cannot run it under FSDP. Use "
            "strategy=ddp, or an optimizer that treats each number by itself, such as AdamW."
        )


def _trained(make: Callable[..., Any], settings: dict[str, Any], dtype: Any, rows: int) -> Tensor:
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
