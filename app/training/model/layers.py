"""Kinds of layer that a run must speak up about."""

from torch import nn

from app.core.notices import Notices
from app.errors import Refusal
from app.safeguards.inventory import renormed_tables

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def refuse_renormed_tables(module: nn.Module) -> None:
    for name in renormed_tables(module):
        raise Refusal(
            f"{name} has max_norm, so each rank would shrink the rows that it looks up, and the "
            "ranks would drift apart. Normalise the rows after the lookup, or use strategy=none."
        )


def note_layers_that_follow_the_micro_batch(module: nn.Module, notices: Notices) -> None:
    training = [layer for layer in module.modules() if layer.training]
    found = ["batch norm"] * any(isinstance(layer, _BATCH_NORMS) for layer in training)
    found += ["dropout"] * any(map(_drops_out, training))
    if found:
        notices.add(
            f"with {' and '.join(found)}, the result follows the number of devices; set "
            "dataloader.micro_batch_size or exact=true to pin it"
        )


def refuse_narrow_shortcuts(model: nn.Module) -> None:
    """oneDNN writes past a buffer in their backward pass: uxlfoundation/oneDNN#6035."""
    for name, layer in model.named_modules():
        is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
        if is_pointwise and layer.stride != (1, 1) and layer.weight.shape[1] < 16:
            raise Refusal(
                f"with channels_last on a CPU, torch crashes or gives wrong gradients for {name}, "
                "a strided 1×1 convolution of under 16 channels. Set channels_last=false."
            )


def _drops_out(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, _DROPOUTS) and layer.p > 0
