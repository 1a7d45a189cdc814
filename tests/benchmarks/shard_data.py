"""The shards that large_data.py trains on, and the peers that read them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from app.data.fashion_mnist import FashionMNIST
from app.data.idx import read_idx
from app.data.images import GreyImages
from tests.samples import write_tar


def garments(root):
    pixels = read_idx(Path(root) / "train-images-idx3-ubyte.gz", 3)
    return pixels, read_idx(Path(root) / "train-labels-idx1-ubyte.gz", 1).long()


class SortedGarments:
    """All of one class, and then all of the next, in 60 shards."""

    def __init__(self, root):
        pixels, labels = garments(root)
        order = labels.argsort(stable=True)
        self.train = GreyImages(pixels[order], labels[order], mean=72.9, std=90.0)
        self.train.shard_sizes = [1000] * 60
        self.val = FashionMNIST(root).test


def write_shards(folder, pixels, labels, shards):
    """The same rows of bytes as Parquet, as tars and as tokens."""
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(np.array_split(np.arange(len(labels)), shards)):
        stem, images = folder / f"{number:04}", pixels[rows]
        column = pa.FixedSizeListArray.from_arrays(images.ravel(), images.shape[1])
        pq.write_table(pa.table({"image": column, "label": labels[rows]}), f"{stem}.parquet")
        samples = [(n, {"raw": pixels[n].tobytes(), "cls": b"%d" % labels[n]}) for n in rows]
        write_tar(f"{stem}.tar", samples)
        images.tofile(f"{stem}.bin")


def _scaled(pixels):
    return (torch.as_tensor(pixels).float() - 72.9) / 90.0


def of_row(row):
    return _scaled(row["image"]), torch.as_tensor(row["label"])


def of_files(files):
    return _scaled(np.frombuffer(files["raw"], np.uint8).copy()), int(files["cls"])


def transform_of_files():
    """Not a `_partial_`, each call of which Hydra would check."""
    return of_files


def hugging_face(folder):
    """Its fastest way is to take whole batches."""
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    files = sorted(map(str, Path(folder).glob("*.parquet")))
    stream = datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=f"{folder}/cache"
    )
    return _Converted(stream.shuffle(seed=0, buffer_size=10_000).with_format("numpy"))


class _Converted(torch.utils.data.IterableDataset):
    is_batched = True

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return map(of_row, self.stream.iter(128, drop_last_batch=True))


def web_dataset(folder):
    import webdataset

    files = sorted(map(str, Path(folder).glob("*.tar")))
    return webdataset.WebDataset(files, shardshuffle=60).shuffle(10_000).map(of_files)


READERS = {
    "batches": hugging_face,
    "webdataset": web_dataset,
}
