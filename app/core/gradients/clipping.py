"""Scaling, measuring and clipping gradients, which may be sparse or sharded."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from app.core.distributed.base import Runtime
from app.core.gradients.sparse import dense_values


@torch.no_grad()
def scale_gradients(parameters: list[nn.Parameter], factor: float, runtime: Runtime) -> None:
    """On a GPU, in one launch for each type. A list of mixed kinds would take one a tensor."""
    kinds: dict[object, list[Tensor]] = defaultdict(list)
    for gradient in [runtime.to_local(p.grad) for p in parameters if p.grad is not None]:
        if gradient.is_cpu and gradient.itemsize < 4:
            gradient.mul_(factor)  # there, `_foreach_mul_` would round the factor to a half
        else:
            kinds[gradient.device, gradient.dtype, gradient.layout].append(gradient)
    for gradients in kinds.values():
        torch._foreach_mul_(gradients, factor)


def gradient_norm(parameters: list[nn.Parameter], runtime: Runtime) -> Tensor:
    gradients = [dense_values(p.grad) for p in parameters if p.grad is not None]
    return runtime.total_norm(gradients)


def clip_gradients(parameters: list[nn.Parameter], most: float, norm: Tensor) -> None:
    """As `clip_grad_norm_`, which refuses sparse gradients."""
    factor = (most / (norm + 1e-6)).clamp(max=1)
    if factor.is_cpu and factor == 1:  # asking a GPU would wait for it
        return
    dense = [p for p in parameters if p.grad is not None and not p.grad.is_sparse]
    torch.nn.utils.clip_grads_with_norm_(dense, most, norm)
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad * factor
