"""Checks for layers that a run must refuse or warn about."""

from torch import nn

from app.core.notices import Notices
from app.errors import Refusal
from app.safeguards.inventory import max_norm_embeddings

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def refuse_max_norm_embeddings(module: nn.Module) -> None:
    if names := max_norm_embeddings(module):
        raise Refusal(
            f"{names[0]} has max_norm, so each rank would shrink the rows that it looks up, "
            "and the ranks would drift apart. Normalise the rows after the lookup, or use "
            "strategy=none."
        )


def note_batch_dependent_layers(module: nn.Module, notices: Notices) -> None:
    """Add a notice if batch norm or dropout makes the result depend on the micro-batch size."""
    training = [layer for layer in module.modules() if layer.training]
    found = []
    if any(isinstance(layer, _BATCH_NORMS) for layer in training):
        found.append("batch norm")
    if any(map(_has_dropout, training)):
        found.append("dropout")
    if found:
        notices.add(
            f"with {' and '.join(found)}, the result depends on the number of devices; to avoid "
            "that, set dataloader.micro_batch_size or exact=true"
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


def _has_dropout(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, _DROPOUTS) and layer.p > 0
