"""Checks for layers that a run must refuse or warn about."""

import math

from torch import nn

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.notices import Notices
from app.errors import Refusal
from app.safeguards.inventory import max_norm_embeddings

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def refuse_max_norm_embeddings(module: nn.Module, notices: Notices) -> None:
    if names := max_norm_embeddings(module):
        notices.stop(
            f"{names[0]} has max_norm, so each rank would shrink the rows that it looks up, "
            "and the ranks would drift apart. Normalise the rows after the lookup, or use "
            "strategy=none."
        )


def note_batch_dependent_layers(module: nn.Module, config: Config, runtime: Runtime) -> None:
    """Add a notice if batch norm sees only a part of the batch, or the ranks change the result."""
    training = [layer for layer in module.modules() if layer.training]
    has_batch_norm = any(isinstance(layer, _BATCH_NORMS) for layer in training)
    batch_size, pieces = config.dataloader.batch_size, config.micro_batches(runtime.ranks.size)
    if pieces == 1:
        return
    sees = f"batch norm sees {math.ceil(batch_size / pieces)} of a batch's {batch_size} samples"
    found = ["batch norm"] if has_batch_norm else []
    if any(map(has_dropout, training)):
        found.append("dropout")
    if found and not config.pins_micro_batch():
        runtime.notices.warn(
            f"with {' and '.join(found)}, the result depends on the number of devices"
            + (f" ({sees})" if has_batch_norm else "")
            + "; to avoid that, set dataloader.micro_batch_size or exact=true"
        )
    elif has_batch_norm and config.exact:
        runtime.notices.warn(
            f"under exact=true, {sees} at a time; if that is too few, raise "
            "dataloader.micro_batch_size"
        )


def refuse_narrow_strided_convs(model: nn.Module) -> None:
    """Refuse strided 1×1 convolutions of under 16 input channels, for channels_last on a CPU.

    oneDNN writes past a buffer in their backward pass: uxlfoundation/oneDNN#6035.
    """
    for name, layer in model.named_modules():
        is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
        if is_pointwise and layer.stride != (1, 1) and layer.weight.shape[1] < 16:
            raise Refusal(
                f"with channels_last on a CPU, torch crashes or gives wrong gradients for {name}, "
                "a strided 1×1 convolution of under 16 channels. Set channels_last=false."
            )


def has_dropout(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, _DROPOUTS) and layer.p > 0
