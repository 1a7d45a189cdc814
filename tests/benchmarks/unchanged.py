"""The MLP on datasets as researchers have them. samerun and the peers get the very same object."""

import io

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, TensorDataset, random_split

from tests.benchmarks.shard_data import garments
from tests.benchmarks.throughput import AT_BEST, AT_DEFAULTS, WORKERS, compare, peers_on, samerun
from tests.benchmarks.turns import race
from tests.benchmarks.workloads import Garments


def tensors(root):
    pixels, labels = garments(root)
    return TensorDataset((pixels[:, None].float() - 72.9) / 90.0, labels)


def nested_tensors(root):
    return random_split(ConcatDataset(random_split(tensors(root), [0.5, 0.5])), [0.9, 0.1])[0]


def hugging_face(root):
    import datasets

    images, labels = tensors(root).tensors
    columns = {"image": images.flatten(1).numpy(), "label": labels.numpy()}
    return datasets.Dataset.from_dict(columns).with_format("torch")


class Photos(Dataset):
    """Each sample is decoded from a JPEG of 224×224 and made small. Nothing is drawn."""

    classes = range(10)

    def __init__(self, root):
        pixels, labels = garments(root)
        self.files, self.labels = [io.BytesIO() for _ in range(1024)], labels.tolist()
        for file, image in zip(self.files, pixels.numpy(), strict=False):
            Image.fromarray(image).resize((224, 224)).convert("RGB").save(file, "JPEG")

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index].getvalue())).resize((28, 28)).convert("L")
        return torch.from_numpy((np.float32(image)[None] - 72.9) / 90.0), self.labels[index]


DATASETS = {
    tensors: "a `TensorDataset`",
    nested_tensors: "the same in `random_split` and `ConcatDataset`",
    hugging_face: "Hugging Face's `Dataset`",
    Garments: "a per-sample `Dataset` with crop and flip",
    Photos: "JPEG files, with `dataloader.cache=true`",
}


def _part(build):
    def part(bench, data, rounds):
        root = data / "fashion_mnist"
        target = f"{build.__module__}.{build.__name__}"
        bench.write("conf/data/own.yaml", f"train: {{_target_: {target}, root: {root}}}")
        own = "data=own model.input_shape=[784] model.outputs=10"
        own += f" dataloader.cache={build is Photos}"
        # The untimed first turns take the cache through its first epoch.
        workers = [0] if build in (tensors, nested_tensors) else WORKERS
        contenders = [samerun(bench, "samerun", "MLP", own, n) for n in workers]
        best = race(contenders + peers_on(bench, "MLP", root, build, workers), rounds)
        for name in (AT_DEFAULTS, AT_BEST):
            compare("MLP", best, "samerun", name, f"MLP on {DATASETS[build]}")

    return part


PARTS = {build.__name__.lower(): _part(build) for build in DATASETS}
