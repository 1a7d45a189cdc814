"""Grey images in memory, served and augmented a whole batch at a time."""

import torch
from torch import Tensor
from torch.nn import functional


class GreyImages:
    def __init__(
        self,
        pixels: Tensor,
        labels: Tensor,
        *,
        mean: float,
        std: float,
        pad: int = 0,
        flip: bool = False,
        on_device: bool = False,
    ) -> None:
        """`pixels` are bytes of [count, height, width]; `mean` and `std` are in their units."""
        self.classes = range(10)
        self.on_device = on_device
        self._pixels = functional.pad(pixels, [pad] * 4)
        self._labels = labels.long()
        self._height, self._width = pixels.shape[1:]
        self._mean, self._std = mean, std
        self._shifts, self._flip = 2 * pad + 1, flip

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, labels = self.get_batch(torch.tensor([index]), torch.randint(2**62, (1,)))
        return images[0], labels[0]

    def to(self, device: torch.device) -> None:
        self._pixels, self._labels = self._pixels.to(device), self._labels.to(device)

    def get_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """A sample's crop and flip come from its own seed, whatever batch it is in."""
        indices = indices.to(self._pixels.device, non_blocking=True)
        seeds = seeds.to(self._pixels.device, non_blocking=True)
        crops = self._pixels.unfold(1, self._height, 1).unfold(2, self._width, 1)
        corners = indices, (seeds >> 1) % self._shifts, (seeds >> 32) % self._shifts
        if crops.is_cpu:  # NumPy copies whole rows, in a quarter of torch's time
            images = torch.from_numpy(crops.numpy()[tuple(part.numpy() for part in corners)])
        else:
            images = crops[corners]
        if self._flip:
            # Bytes wrap around, so this is exact. torch.where takes ten times as long.
            images += (images.flip(2) - images) * (seeds & 1).byte().view(-1, 1, 1)
        images = images.float().sub_(self._mean).mul_(1 / self._std)
        return images.unsqueeze(1), self._labels[indices]
