"""Trainable parameters of several types, such as fp32 norm layers within bf16 blocks.

FSDP reduces a block's gradients as one tensor, so it wants one type for all that the block trains.
"""

from collections import Counter

import torch
from torch import Tensor, nn

from app.core.notices import Notices


def of_odd_dtypes(parts: list[nn.Module], notices: Notices) -> set[Tensor]:
    """Return the parameters that must stay unsharded, so that each part trains only one type.

    Inner parts must come first, and the root last. If any part mixes types, only the type with the
    most bytes is sharded, in the whole model: an optimizer's kernels take all tensors of one type
    together, and cannot mix sharded ones with others.
    """
    sizes: Counter[torch.dtype] = Counter()
    trainable: set[Tensor] = set()
    is_mixed = False
    for part in parts:
        own = [p for p in part.parameters() if p.requires_grad and p.ndim and p not in trainable]
        is_mixed |= len({parameter.dtype for parameter in own}) > 1
        trainable.update(own)
        for parameter in own:
            sizes[parameter.dtype] += parameter.nbytes
    if not is_mixed:
        return set()
    ((sharded, size),) = sizes.most_common(1)
    whole = (sizes.total() - size) / 1e6
    notices.add(
        f"FSDP cannot shard a block that trains several dtypes, so it shards the {sharded} "
        f"weights, and each rank keeps the other trainable ones whole ({whole:.3g} MB)"
    )
    return {parameter for parameter in trainable if parameter.dtype != sharded}
