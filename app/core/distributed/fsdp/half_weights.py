"""strategy.low_precision: FSDP gathers weights in half precision, so autocast makes no copy."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from app.core.distributed.placement import RuntimeOptions
from app.core.distributed.precision import HALF_DTYPES

_WORTH_A_NOTICE_BYTES = 10**8


def mixed_precision_policy(options: RuntimeOptions) -> MixedPrecisionPolicy:
    if not options.low_precision:
        return MixedPrecisionPolicy()
    # Casting the inputs would round every float of a batch, targets included.
    half = HALF_DTYPES[options.precision]
    return MixedPrecisionPolicy(half, reduce_dtype=torch.float32, cast_forward_inputs=False)


def run_norms_in_fp32(module: nn.Module) -> None:
    """Add hooks that cast the weights of norm layers to fp32. Call it after `fully_shard`.

    Autocast leaves norm layers alone, and their kernels refuse half weights with fp32 inputs. Any
    layer whose parameters are all vectors counts as a norm layer.
    """
    for layer in module.modules():
        own = dict(layer.named_parameters(recurse=False))
        if own and all(p.ndim == 1 and p.dtype == torch.float32 for p in own.values()):
            layer.register_forward_pre_hook(_add_fp32_weights)
            layer.register_forward_hook(_remove_fp32_weights, prepend=True, always_call=True)


def _add_fp32_weights(layer: nn.Module, _: Any) -> None:
    # An attribute is found before a parameter of the same name.
    vars(layer).update({name: p.float() for name, p in layer.named_parameters(recurse=False)})


def _remove_fp32_weights(layer: nn.Module, *_: Any) -> None:
    for name, _parameter in layer.named_parameters(recurse=False):
        vars(layer).pop(name, None)


def low_precision_notices(blocks: list[nn.Module], options: RuntimeOptions) -> Iterator[str]:
    """Yield a notice if strategy.low_precision=true would save much memory."""
    if options.precision not in HALF_DTYPES or options.low_precision or options.exact:
        return
    weights = {p for block in blocks for p in block.parameters() if p.dtype == torch.float32}
    size = 2 * sum(p.numel() for p in weights)
    if size >= _WORTH_A_NOTICE_BYTES and options.trains:
        yield (
            f"autocast keeps a half-precision copy of all blocks, {size / 1e9:.2f} GB per rank; "
            "with strategy.low_precision=true a rank holds only about one block at a time"
        )
