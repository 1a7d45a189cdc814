"""ResNet-18 (He et al. 2016), with the usual names for its weights."""

from torch import Tensor, nn
from torch.nn import functional


class ResNet18(nn.Module):
    """The residual network of 18 layers, for colour images."""

    def __init__(self, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.conv1 = _convolution(3, width, size=7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = _stage(width, width)
        self.layer2 = _stage(width, 2 * width)
        self.layer3 = _stage(2 * width, 4 * width)
        self.layer4 = _stage(4 * width, 8 * width)
        self.fc = nn.Linear(8 * width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        maps = functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, stride=2, padding=1)
        maps = self.layer4(self.layer3(self.layer2(self.layer1(maps))))
        # Adaptive pooling has no deterministic backward pass on a GPU.
        logits: Tensor = self.fc(maps.mean(dim=(2, 3)))
        return logits


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        """Make a block that takes `before` channels, and gives `after`."""
        super().__init__()
        stride = after // before  # the resolution halves where channels double
        self.conv1 = _convolution(before, after, 3, stride)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = _convolution(after, after, 3, 1)
        self.bn2 = nn.BatchNorm2d(after)
        shortcut: list[nn.Module] = []
        if stride > 1:
            shortcut = [_convolution(before, after, 1, 2), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, maps: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        return functional.relu(change + self.downsample(maps), inplace=True)


def _stage(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(Residual(in_channels, out_channels), Residual(out_channels, out_channels))


def _convolution(in_channels: int, out_channels: int, size: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
