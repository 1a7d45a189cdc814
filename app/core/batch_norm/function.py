"""`F.batch_norm` in train mode, over a batch of which this pass holds only a part."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

# Returns the sum of a vector over all passes of the batch. Its flag is set in a backward pass.
AddUp = Callable[[Tensor, bool], Tensor]


def global_batch_norm(
    add_up: AddUp,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalize this pass's part of the batch by the statistics of the whole."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    with torch.no_grad():
        count, mean, variance = _statistics(add_up, input.detach(), dtype)
        if running_mean is not None and running_var is not None:
            share = momentum * (count > 1).double()  # an empty batch leaves them alone
            unbiased = variance * count / (count - 1).clamp(min=1)
            running_mean.copy_(running_mean.double().lerp(mean, share))
            running_var.copy_(running_var.double().lerp(unbiased, share))
    count, mean, variance = count.clamp(min=1).to(dtype), mean.to(dtype), variance.to(dtype)
    weight = torch.ones_like(mean) if weight is None else weight.to(dtype)
    bias = torch.zeros_like(mean) if bias is None else bias.to(dtype)
    output: Tensor = _Normalize.apply(input, weight, bias, count, mean, variance, eps, add_up)
    return output


def meets_in_backward(node: Any) -> bool:
    """Tell whether this node of a graph adds something up over all passes."""
    return getattr(node, "add_up", None) is not None


def _statistics(add_up: AddUp, input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the whole batch's number of values in a channel, its means and its variances."""
    channels = input.shape[1]
    mean, variance = input.new_zeros(2, channels, dtype=dtype)
    if input.numel():
        # This is batch norm's own kernel, which on a CPU is many times faster than `var_mean`. It
        # gives its results in the type of the running statistics, for which the zeros stand in.
        mean, variance = torch.batch_norm_update_stats(input, mean, variance, 0.0)
    # In float64, the difference of the squares loses nothing that matters.
    mean = mean.double()
    moments = torch.cat([mean.new_ones(1), mean, variance + mean.square()])
    sums = add_up(moments * (input.numel() // channels), False)
    count = sums[0]
    mean, mean_square = sums[1:].view(2, channels) / count.clamp(min=1)
    return count, mean, (mean_square - mean.square()).clamp(min=0)


class _Normalize(Function):
    """Applies given statistics, and has the gradient of a batch norm that has computed them."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, weight, bias, count, mean, variance, ctx.eps, add_up = arguments
        ctx.add_up = add_up if ctx.needs_input_grad[0] else None
        ctx.save_for_backward(input, weight, count, mean, variance)
        return functional.batch_norm(input, mean, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        # A backward pass has gradients enabled only with create_graph=True.
        is_differentiated = torch.is_grad_enabled() and ctx.add_up
        find = _differentiable_gradients if is_differentiated else _gradients
        return *find(ctx.add_up, ctx.eps, *gradients, *ctx.saved_tensors), *[None] * 5


def _gradients(
    add_up: AddUp | None,
    eps: float,
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    count: Tensor,
    mean: Tensor,
    variance: Tensor,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Return the gradients of the input, the weight and the bias, by torch's fused kernels."""
    inverse_std = (variance + eps).rsqrt()
    of_weight = of_bias = torch.zeros_like(mean)
    if input.numel():
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, None, None, mean, inverse_std, True, eps, [False, True, True]
        )
    if add_up is None:  # the input needs no gradient
        return None, of_weight, of_bias
    # The input's gradient is scale * (gradient - mean(of_bias) - normalized * mean(of_weight)). Its
    # last two terms are a batch norm with another weight and bias.
    scale = weight * inverse_std
    slope, offset = add_up(torch.cat([of_weight, of_bias]), True).view(2, -1) * (-scale / count)
    of_input = functional.batch_norm(input, mean, variance, slope, offset, eps=eps)
    return of_input.addcmul_(gradient, _along_channels(scale, input)), of_weight, of_bias


def _differentiable_gradients(
    add_up: AddUp,
    eps: float,
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    count: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `_gradients` does, but with a graph, as a gradient penalty needs."""
    dimensions = [0, *range(2, input.ndim)]

    def mean_of(own_sum: Tensor) -> Tensor:
        return _along_channels(_Sum.apply(own_sum, add_up) / count, input)

    values, gradient = input.to(weight.dtype), gradient.to(weight.dtype)
    centered = values - mean_of(values.sum(dimensions))
    inverse_std = (mean_of(centered.square().sum(dimensions)) + eps).rsqrt()
    normalized = centered * inverse_std
    of_weight, of_bias = (gradient * normalized).sum(dimensions), gradient.sum(dimensions)
    rest = gradient - mean_of(of_bias) - normalized * mean_of(of_weight)
    return _along_channels(weight, input) * inverse_std * rest, of_weight, of_bias


class _Sum(Function):
    """A sum over all passes. Each pass gets the result, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        own, ctx.add_up = arguments
        total: Tensor = ctx.add_up(own.detach(), True)
        return total.clone()  # the passes of a rank share the original

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, None]:
        return _Sum.apply(*gradients, ctx.add_up), None


def _along_channels(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (input.ndim - 2))
