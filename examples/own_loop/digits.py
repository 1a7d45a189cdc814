"""The data of three examples: 1,797 handwritten digits of 8 by 8 pixels, which samerun bundles.

Optical Recognition of Handwritten Digits: Alpaydin and Kaynak 1998, doi:10.24432/C50P49, CC BY 4.0.
"""

from importlib import resources

import numpy as np
import torch


def load_digits():
    """Return the images, scaled to the range from 0 to 1, and their labels, in a fixed order."""
    rows = np.loadtxt(resources.files("app") / "data/digits.csv.gz", np.uint8, delimiter=",")
    rows = torch.from_numpy(np.random.RandomState(0).permutation(rows))
    return rows[:, :64].view(-1, 1, 8, 8) / 16, rows[:, 64].long()
