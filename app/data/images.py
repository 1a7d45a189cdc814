"""Keep grey images in memory, and read and augment them a whole batch at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class GreyImages:
    """A dataset of grey images with labels, which are held in memory."""

    read_ahead = 8192  # samples that a loader without workers reads in one call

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
        """Take uint8 `pixels` of [count, height, width], and `mean` and `std` in the same units."""
        self.classes = range(10)
        self.on_device = on_device
        padded = functional.pad(pixels, [pad] * 4)
        # With a mirrored copy, all augmentation is one lookup.
        self._pixels = torch.stack([padded, padded.flip(2)] if flip else [padded])
        self._labels = labels.long()
        self._height, self._width = pixels.shape[1:]
        self._mean, self._std = mean, std
        self._shifts, self._flip = 2 * pad + 1, int(flip)
        self.to(pixels.device)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, labels = self.get_batch(torch.tensor([index]), torch.randint(2**62, (1,)))
        return images[0], labels[0]

    def to(self, device: torch.device) -> None:
        self._pixels, self._labels = self._pixels.to(device), self._labels.to(device)
        self._crops = self._pixels.unfold(2, self._height, 1).unfold(3, self._width, 1)

    def get_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Return normalised images and their labels.

        A sample's crop and flip come from its own seed, whatever batch it is in.
        """
        if not self._pixels.is_cpu:
            both = torch.stack([indices, seeds]).to(self._pixels.device, non_blocking=True)
            crops = self._crops[self._crop_indices(*both)].unsqueeze(1)
            return crops.float().sub_(self._mean).mul_(1 / self._std), self._labels[both[0]]
        # With each row of pixels viewed as one element, NumPy indexes in a third of torch's time.
        rows = self._crops.numpy().view(f"V{self._width}")
        chosen = rows[self._crop_indices(indices.numpy(), seeds.numpy())].view(np.uint8)
        images = chosen.astype(np.float32).reshape(-1, 1, self._height, self._width)
        images -= self._mean
        images *= 1 / self._std
        return torch.from_numpy(images), torch.from_numpy(self._labels.numpy()[indices.numpy()])

    def _crop_indices(self, indices: Any, seeds: Any) -> tuple[Any, ...]:
        """Return the index into `_crops` of each sample. Tensors and NumPy arrays both work."""
        mirrored = seeds & self._flip
        top = (seeds >> 1) % self._shifts
        left = (seeds >> 32) % self._shifts
        # In the mirrored copy, the same crop begins at `shifts - 1 - left`.
        return mirrored, indices, top, abs(mirrored * (self._shifts - 1) - left)
