"""Datasets with `__getitems__`, and costly ones for dataloader.cache."""

import numpy as np
import torch
from lab import note


class Plain(torch.utils.data.Dataset):
    """Notes each sample that it reads. The sample `noisy` draws a random number."""

    def __init__(self, size=40, noisy=None, split="train"):
        self.size, self.noisy, self.split = size, noisy, split
        self.table = torch.arange(4.0 * size).view(4, size).sin()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        note("read", index=index, split=self.split)
        return self.sample(index)

    def sample(self, index):
        noise = np.random.rand() if index == self.noisy else 0
        return {"index": index, "x": self.table[:, index] + noise}


class Batched(Plain):
    def __getitems__(self, indices):
        return [self.sample(index) for index in indices]


class Centred(Plain):
    """Its `__getitems__` makes each sample follow the others."""

    def __getitems__(self, indices):
        samples = [self.sample(index) for index in indices]
        mean = sum(sample["x"] for sample in samples) / len(samples)
        return [sample | {"x": sample["x"] - mean} for sample in samples]


class Relabelled(Batched):
    """Corrects one sample, in `__getitem__` alone."""

    def __getitem__(self, index):
        return super().__getitem__(0 if index == 1 else index)


class RelabelledPlain(Relabelled):
    __getitems__ = None


class Sorting(Plain):
    def __getitems__(self, indices):
        return [self.sample(index) for index in sorted(indices)]


class WrongInFullBatches(Plain):
    def __getitems__(self, indices):
        return [self.sample(index if len(indices) == 16 else 0) for index in indices]


class OwnGenerator(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.generator = np.random.default_rng(0)

    def sample(self, index):
        return {"index": index, "x": self.table[:, index] + self.generator.random()}


class BatchedOwnGenerator(OwnGenerator, Batched):
    pass


class Drifting(Plain):
    """Its samples change once it has been read through."""

    reads = 0

    def sample(self, index):
        self.reads += 1
        return {"index": index, "x": self.table[:, index] + (self.reads > 42)}
