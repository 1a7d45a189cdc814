"""Making a model's batch norm layers call `global_batch_norm`, with their classes and names kept.

A layer's own `forward` still runs, and only its call of `F.batch_norm` is replaced. So a subclass
keeps whatever else it does, such as an activation.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm  # torch's only common base class
from torch.overrides import TorchFunctionMode

from app.core.batch_norm.function import AddUp, global_batch_norm

__all__ = ["BatchNorm", "is_replaced", "replace_forward", "set_adder"]

# While statistics are shared, this returns the `AddUp` for the layer of a number. It is no
# attribute of the layers, which may be copied or pickled.
_adder: Callable[[int], AddUp] | None = None


def set_adder(adder: Callable[[int], AddUp] | None) -> None:
    global _adder
    _adder = adder


def replace_forward(layer: BatchNorm, number: int) -> None:
    """Let the layer take part, under this number, whenever statistics are shared."""
    kind = type(layer)
    if isinstance(layer, nn.SyncBatchNorm) and kind.forward is not nn.SyncBatchNorm.forward:
        # The subclass's `super().forward` must not reach SyncBatchNorm's.
        layer.__class__ = type(kind.__name__, (kind, _UnsyncedBatchNorm), {})
    own_forward = vars(layer).get("forward")  # a library may have wrapped the layer already
    # Not a closure, which in a deep copy of the model would run the original layer.
    layer.forward = partial(_forward, layer, number, own_forward)  # type: ignore[method-assign]


def is_replaced(layer: nn.Module) -> bool:
    return getattr(layer.forward, "func", None) is _forward


class _UnsyncedBatchNorm(nn.SyncBatchNorm):
    forward = BatchNorm.forward


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(
    layer: BatchNorm, number: int, own_forward: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    of_class: Any = type(layer).forward
    if of_class is nn.SyncBatchNorm.forward:  # which has collectives of its own, and refuses a CPU
        of_class = BatchNorm.forward
    forward = own_forward or partial(of_class, layer)
    if _adder is None or not layer.training:
        return forward(*arguments, **keywords)
    replacing = _Replacing(_adder(number))
    with replacing:
        output = forward(*arguments, **keywords)
    if not replacing.has_seen_a_call:
        _warn_once(type(layer).__name__)
    return output


@cache
def _warn_once(class_name: str) -> None:
    warnings.warn(
        f"{class_name} does not call F.batch_norm, so batch_norm=global cannot reach it. If it "
        "computes statistics of its own, they are those of one micro-batch.",
        stacklevel=1,
    )


class _Replacing(TorchFunctionMode):
    """Turns each call of `F.batch_norm` in train mode into one of `global_batch_norm`."""

    def __init__(self, add_up: AddUp) -> None:
        super().__init__()
        self._add_up = add_up
        self.has_seen_a_call = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        self.has_seen_a_call |= function is functional.batch_norm
        # `F.batch_norm` passes on its three tensors by position, and all the rest by name.
        if function is functional.batch_norm and options.pop("training"):
            output: Tensor = global_batch_norm(self._add_up, *args, **options)
            return output
        return function(*args, **(kwargs or {}))
