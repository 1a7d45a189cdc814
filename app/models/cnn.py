import itertools
from collections.abc import Sequence

from torch import nn

from app.errors import Refusal


class CNN(nn.Sequential):
    """Blocks of convolution, batch norm, ReLU and max pooling, followed by a linear layer.

    It avoids adaptive pooling, whose backward pass on a GPU is not deterministic.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        channels: Sequence[int] = (32, 64),
        dropout: float = 0.0,
    ) -> None:
        shrink = 2 ** len(channels)
        if len(input_shape) != 3 or min(input_shape[1:]) < shrink:
            raise Refusal(
                f"a CNN of {len(channels)} blocks needs images of at least [C, {shrink}, {shrink}]"
                f", and these are {list(input_shape)}. Shorten model.channels, or use model=mlp."
            )
        depth, height, width = input_shape
        widths = [depth, *channels]
        blocks = [_block(*pair) for pair in itertools.pairwise(widths)]
        features = widths[-1] * (height // shrink) * (width // shrink)
        super().__init__(*blocks, nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, outputs))


def _block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        # Batch norm would cancel a bias.
        nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    )
