import itertools
import math
from collections.abc import Sequence

from torch import nn


class MLP(nn.Sequential):
    """Flattens its input, and applies linear layers with ReLU and dropout between them."""

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        hidden: Sequence[int] = (256,),
        dropout: float = 0.0,
    ) -> None:
        widths = [math.prod(input_shape), *hidden]
        layers: list[nn.Module] = [nn.Flatten()]
        for in_features, out_features in itertools.pairwise(widths):
            layers += [nn.Linear(in_features, out_features), nn.ReLU(), nn.Dropout(dropout)]
        super().__init__(*layers, nn.Linear(widths[-1], outputs))
