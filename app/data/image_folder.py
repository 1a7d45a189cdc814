"""Read images from a folder that has a subfolder for each class, decoding one at a time."""

import hashlib
import math
import os
import random
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from app.errors import Refusal, suggest

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
}
# ImageNet's statistics, which pretrained weights expect.
_MEAN = 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_STD = 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
_SPLITS = ("train", "val", "test")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")

ByClass = dict[str, list[Path]]


class ImageFolder:
    """Holds the splits of a folder of classes, or of its train/, val/ and test/ subfolders.

    Without a val/, `val_fraction` of each class is held out of training.
    """

    def __init__(
        self,
        root: str,
        size: int = 224,
        least_crop: float = 0.35,
        flip: bool = True,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        sampler: Callable[..., Any] | None = None,
        predict: str | None = None,
    ) -> None:
        if not 0 <= val_fraction < 1:
            raise Refusal(f"data.val_fraction={val_fraction} must be at least 0 and below 1.")
        if not (1 <= size <= 4096 and 0 < least_crop <= 1):
            raise Refusal(
                "data.size must be from 1 to 4096, and data.least_crop above 0 and up to 1."
            )
        self.notices: list[str] = []
        folder = Path(root).expanduser()
        splits = self._find(folder)
        classes = list(splits["train"])
        for name, by_class in splits.items():
            if unknown := sorted(by_class.keys() - classes):
                hint = suggest(unknown[0], classes) if len(classes) < 20 else ("Add it to them.")
                raise Refusal(
                    f"{root}/{name} has the class '{unknown[0]}', which the training images lack. "
                    f"{hint}"
                )
        if "val" not in splits and val_fraction:
            splits["val"] = _hold_out(splits["train"], val_fraction, split_seed)
        self.train = Images(splits["train"], classes, size, least_crop, flip)
        self.val, self.test = (
            Images(splits[name], classes, size, root=folder)
            if any(splits.get(name, {}).values())
            else None
            for name in ("val", "test")
        )
        self.sampler = sampler
        self._size = size
        self._unlabelled = Path(predict).expanduser() if predict else None
        # <root>/predict has the images to predict. But without a train/, it is one of the classes.
        if not predict and (folder / "predict").is_dir() and "predict" not in classes:
            self._unlabelled = folder / "predict"

    @property
    def predict(self) -> "Images | None":
        """Return all images beneath the folder to predict, if any. Only mode=predict reads this."""
        if self._unlabelled is None:
            return None
        files = _files_under(self._unlabelled) if self._unlabelled.is_dir() else []
        images = [file for file in files if file.suffix.lower() in SUFFIXES]
        if not images:
            raise Refusal(f"data.predict={self._unlabelled} is not a folder with images.")
        if others := sorted(set(files) - set(images)):
            self.notices.append(f"files that are not images: {len(others)}, such as {others[0]}")
        classes = self.train.classes
        return Images({classes[0]: images}, classes, self._size, root=self._unlabelled)

    def _find(self, root: Path) -> dict[str, ByClass]:
        """Return the image files of each split by class, and add a notice of what is skipped."""
        if not root.is_dir():
            raise Refusal(f"data.root={root} is not a folder. Give one with a subfolder per class.")
        inside = {path.name: path for path in _entries(root) if path.is_dir()}
        folders = {
            name.lower(): inside.pop(name) for name in list(inside) if name.lower() in _SPLITS
        }
        members = {name: _entries(folder) for name, folder in folders.items()}
        others = [path for path in _entries(root) if path not in folders.values()]
        if "train" in members:
            skipped = [path for path in others if path.name != "predict"]
        else:  # the classes' folders are directly in the root
            members["train"] = others
            skipped = []
        splits: dict[str, ByClass] = {}
        for split, paths in members.items():
            splits[split] = {}
            for path in paths:
                files = _files_under(path)
                images = [f for f in files if f != path and f.suffix.lower() in SUFFIXES]
                skipped += sorted(set(files) - set(images))
                if images:
                    splits[split][_normalised_name(path)] = images
            if not splits[split]:
                raise Refusal(
                    f"{folders.get(split, root)} has no subfolder with images. Put each class in a "
                    "subfolder of its own, as in cats/1.jpg."
                )
        if skipped:
            self.notices.append(
                f"files that are not images in a class's folder are left out: {len(skipped)}, such "
                f"as {skipped[0]}"
            )
        return splits


class Images:
    """A dataset of normalised square images and their labels.

    An image is cropped at random if `least_crop` is given, and otherwise to its central square.
    """

    def __init__(
        self,
        by_class: ByClass,
        classes: list[str],
        size: int,
        least_crop: float | None = None,
        flip: bool = False,
        root: Path = Path(),
    ) -> None:
        self.classes, self._root = classes, root
        # These are arrays, since reference counts make each forked worker copy a list's memory.
        self.labels = np.array([classes.index(name) for name in by_class]).repeat(
            [len(paths) for paths in by_class.values()]
        )
        self._paths = np.array([bytes(path) for paths in by_class.values() for path in paths])
        self._size, self._least_crop, self._flip = size, least_crop, flip

    def __len__(self) -> int:
        return len(self.labels)

    def describe(self, indices: Tensor, predictions: dict[str, Any]) -> dict[str, list[str]]:
        """Return the columns that mode=predict adds: each image's file, and its predicted class."""
        paths = (
            Path(os.fsdecode(path)).relative_to(self._root) for path in self._paths[indices.numpy()]
        )
        columns = {"file": [bytes(path).decode(errors="replace") for path in paths]}
        if "class" in predictions:
            columns["class_name"] = [self.classes[number] for number in predictions["class"]]
        return columns

    def get_sample(self, index: int, seed: int) -> tuple[Tensor, int]:
        rng, shape = random.Random(seed), (self._size, self._size)
        image = _decode(Path(os.fsdecode(self._paths[index])), 2 * self._size)
        if self._least_crop is None:
            image = ImageOps.fit(image, shape, Image.Resampling.BILINEAR)
        else:
            box = _random_box(*image.size, self._least_crop, rng)
            image = image.resize(shape, Image.Resampling.BILINEAR, box)
        if self._flip and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = torch.from_numpy(np.array(image).transpose(2, 0, 1).astype(np.float32, order="C"))
        return pixels.sub_(_MEAN).div_(_STD), int(self.labels[index])


def _decode(path: Path, least_size: int) -> Image.Image:
    """Return the image in RGB as a viewer shows it: upright, and on white where transparent."""
    try:
        with Image.open(path) as file:
            # A large JPEG decodes faster at a smaller scale.
            file.draft(None, (least_size, least_size))
            image, is_tiff = ImageOps.exif_transpose(file), file.format == "TIFF"
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise Refusal(f"{path} is damaged ({reason}). Replace or remove it.") from None
    if image.mode == "F" or (image.mode == "I" and is_tiff):
        image = _from_floats(image, path)
    elif image.mode.startswith("I"):  # 16 bits of grey, which convert() would clip to white
        image = Image.fromarray((np.array(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_floats(image: Image.Image, path: Path) -> Image.Image:
    """Convert an image of floats from 0 (black) to 1 (white) to 8 bits.

    Other floats, and signed or 32-bit integers, are refused, since no file says what white is.
    """
    values = np.array(image)
    if image.mode != "F" or not ((values >= 0) & (values <= 1)).all():
        kind = "floats" if image.mode == "F" else "signed or 32-bit whole numbers"
        raise Refusal(
            f"{path} holds {kind} from {values.min():g} to {values.max():g}, so it is unclear "
            "which value is white. Save it with 8 or 16 unsigned bits, or as floats from 0 to 1."
        )
    return Image.fromarray((255 * values).round().astype(np.uint8))


def _random_box(
    width: int, height: int, least: float, rng: random.Random
) -> tuple[float, float, float, float]:
    """Return a nearly square crop, with between `least` and all of the largest square's area."""
    side = min(width, height) * math.sqrt(rng.uniform(least, 1))
    stretch = (4 / 3) ** rng.uniform(-0.5, 0.5)
    across, down = min(width, side * stretch), min(height, side / stretch)
    left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
    return left, top, min(width, left + across), min(height, top + down)


def _hold_out(train: ByClass, fraction: float, seed: int) -> ByClass:
    """Remove the same fraction of each class from `train`, and return the removed images.

    A class always keeps at least one image for training.
    """

    def shuffle_key(path: Path) -> bytes:
        text = f"{seed}/{_normalised_name(path.parent)}/{_normalised_name(path)}"
        return hashlib.sha256(os.fsencode(text)).digest()

    held = {}
    for name, paths in train.items():
        count = min(len(paths) - 1, max(1, round(fraction * len(paths))))
        chosen = set(sorted(paths, key=shuffle_key)[:count])
        held[name] = [path for path in paths if path in chosen]
        train[name] = [path for path in paths if path not in chosen]
    return held


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for entry in _entries(path) for file in _files_under(entry)]


def _entries(folder: Path) -> list[Path]:
    """List a folder in the same order on every system, without hidden files and system files."""
    paths = (p for p in folder.iterdir() if not p.name.startswith("."))
    return sorted((p for p in paths if p.name.lower() not in _SYSTEM_FILES), key=_normalised_name)


def _normalised_name(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS may store é as e and an accent
