"""The Fashion-MNIST data set (Xiao, Rasul and Vollgraf 2017)."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from app.data.download import download
from app.data.idx import read_idx
from app.data.images import GreyImages
from app.errors import Refusal

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Only downloads are checked, since copies from elsewhere, such as Debian's, are recompressed.
MD5 = {
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}


class FashionMNIST:
    """Holds the splits, with the last `val_fraction` of the training images as `val`.

    Training images are shifted at random by up to `pad` pixels, and mirrored at random with `flip`.
    """

    def __init__(
        self,
        root: str,
        url: str = URL,
        val_fraction: float = 0.1,
        pad: int = 2,
        flip: bool = True,
        on_device: bool = True,
        sampler: Callable[..., Any] | None = None,
    ) -> None:
        if not 0 <= val_fraction < 1:
            raise Refusal(f"data.val_fraction={val_fraction} must be at least 0 and below 1.")
        if not 0 <= pad <= 28:
            raise Refusal(f"data.pad={pad} is out of range. Make it from 0 to 28.")
        folder = Path(root).expanduser()
        split = partial(GreyImages, mean=72.9, std=90.0, on_device=on_device)
        pixels, labels = _read(folder, url, "train")
        kept = len(labels) - round(val_fraction * len(labels))
        self.train = split(pixels[:kept], labels[:kept], pad=pad, flip=flip)
        self.val = split(pixels[kept:], labels[kept:]) if val_fraction else None
        self.test = split(*_read(folder, url, "t10k"))
        self.sampler = sampler


def _read(folder: Path, url: str, part: str) -> tuple[Tensor, Tensor]:
    pixels = read_idx(_find_or_download(folder, url, f"{part}-images-idx3-ubyte"), dimensions=3)
    labels = read_idx(_find_or_download(folder, url, f"{part}-labels-idx1-ubyte"), dimensions=1)
    if len(pixels) != len(labels) or (labels > 9).any():
        raise Refusal(
            f"the {len(labels)} {part} labels in {folder} do not match its {len(pixels)} images, "
            "or are not all from 0 to 9. Delete both files, and they will be downloaded again."
        )
    return pixels, labels


def _find_or_download(folder: Path, url: str, name: str) -> Path:
    """Return the path of the file, gzipped or unpacked. Download it first if it is missing."""
    packed, unpacked = folder / f"{name}.gz", folder / name
    if not packed.exists() and not unpacked.is_file():
        download(f"{url}/{packed.name}", packed, MD5[name])
    return packed if packed.exists() else unpacked
