"""Optical Recognition of Handwritten Digits: Alpaydin and Kaynak 1998, doi:10.24432/C50P49.

digits.csv.gz is the UCI data set's test file, under CC BY 4.0, as scikit-learn ships it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from app.data.images import GreyImages


class Digits:
    """Holds 1,797 images of 8 by 8 pixels, in a fixed split into `train`, `val` and `test`."""

    def __init__(self, on_device: bool = True, sampler: Callable[..., Any] | None = None) -> None:
        rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.uint8, delimiter=",")
        # RandomState's stream is frozen, so the split is the same for every seed and version.
        shuffled = torch.from_numpy(np.random.RandomState(0).permutation(rows))
        self.train, self.val, self.test = (
            GreyImages(part[:, :64].view(-1, 8, 8), part[:, 64], mean=5, std=6, on_device=on_device)
            for part in shuffled.split([1257, 270, 270])
        )
        self.sampler = sampler
