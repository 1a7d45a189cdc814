"""Scaling, measuring and clipping gradients, which may be sparse or sharded."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from app.core.distributed.base import Runtime
from app.core.gradients.sparse import dense_values


@torch.no_grad()
def scale_gradients(parameters: list[nn.Parameter], factor: float, runtime: Runtime) -> None:
    """Multiply the gradients by `factor` in place.

    They are grouped by device, dtype and layout, so that a GPU needs one kernel launch for each
    group. A mixed list would need one for each tensor.
    """
    kinds: dict[object, list[Tensor]] = defaultdict(list)
    for gradient in [runtime.to_local(p.grad) for p in parameters if p.grad is not None]:
        if gradient.is_cpu and gradient.itemsize < 4:
            gradient.mul_(factor)  # `_foreach_mul_` would round the factor to half precision
        else:
            kinds[gradient.device, gradient.dtype, gradient.layout].append(gradient)
    for gradients in kinds.values():
        torch._foreach_mul_(gradients, factor)  # torch has no public name for this kernel


def gradient_norm(parameters: list[nn.Parameter], runtime: Runtime) -> Tensor:
    """Return the norm of all the gradients together. Under FSDP it is a collective."""
    gradients = [dense_values(p.grad) for p in parameters if p.grad is not None]
    return runtime.total_norm(gradients)


def clip_gradients(parameters: list[nn.Parameter], max_norm: float, norm: Tensor) -> None:
    """Scale the gradients, whose norm is `norm`, down to a norm of at most `max_norm`.

    Unlike `clip_grad_norm_`, this also takes sparse gradients.
    """
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    if factor.is_cpu and factor == 1:  # on a GPU, the comparison would force a sync
        return
    dense = [p for p in parameters if p.grad is not None and not p.grad.is_sparse]
    torch.nn.utils.clip_grads_with_norm_(dense, max_norm, norm)
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad * factor
