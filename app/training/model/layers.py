"""Checks for layers that a run must refuse or warn about."""

import math

from torch import nn

from app.config.schema import Config
from app.core.batch_norm.layers import BatchNorm
from app.core.distributed.base import Runtime
from app.core.notices import Notices
from app.errors import Refusal
from app.safeguards.inventory import max_norm_embeddings

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def refuse_max_norm_embeddings(module: nn.Module, notices: Notices) -> None:
    if names := max_norm_embeddings(module):
        notices.stop(
            f"{names[0]} has max_norm, so each rank would shrink the rows that it looks up, "
            "and the ranks would drift apart. Normalise the rows after the lookup, or use "
            "strategy=none."
        )


def note_batch_dependent_layers(
    module: nn.Module, config: Config, runtime: Runtime, is_manual: bool = False
) -> None:
    """Add a notice if batch norm sees only a part of the batch, or the ranks change the result.

    Under manual optimization, which `is_manual` stands for, the micro-batch cannot be pinned.
    """
    notices, is_global = runtime.notices, runtime.batch_norm.is_global
    if is_global and not runtime.batch_norm.layers:
        notices.add("batch_norm=global has no effect, since the model has no batch norm layer")
    batch_size, pieces = config.dataloader.batch_size, config.micro_batches(runtime.ranks.size)
    if pieces == 1:
        return
    training = [layer for layer in module.modules() if layer.training]
    norms = [] if is_global else [layer for layer in training if isinstance(layer, BatchNorm)]
    is_synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in norms)
    if is_synced and pieces > runtime.ranks.size:
        notices.warn(
            "SyncBatchNorm sees one micro-batch of each rank at a time, so the result depends on "
            "the number of devices; batch_norm=global gives it the whole batch"
        )
    if any(not isinstance(layer, nn.SyncBatchNorm) for layer in norms):
        sees = f"batch norm sees {math.ceil(batch_size / pieces)} of a batch's {batch_size} samples"
        if config.exact:
            notices.warn(f"under exact=true, {sees} at a time; batch_norm=global gives it all")
        elif not config.pins_micro_batch():
            notices.warn(
                f"{sees}, so the result depends on the number of devices; batch_norm=global gives "
                "it all"
            )
    if any(map(has_dropout, training)) and not config.pins_micro_batch():
        needs_one_a_rank = is_manual or (is_global and (config.script or runtime.shards_weights))
        remedy = "; to avoid that, set dataloader.micro_batch_size or exact=true"
        remedy = "" if needs_one_a_rank else remedy
        notices.warn(
            "dropout draws other masks on another number of devices, so the result depends on that "
            f"number{remedy}"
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
