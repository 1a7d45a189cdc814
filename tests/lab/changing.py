"""Data that changes during a run, and hooks that change it or only read it."""

import random

import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)

SETTINGS, DATA = {"shift": 0.0}, {}


def table(size=24, seed=0):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sum(1, keepdim=True)


def net():
    return nn.Linear(4, 1)


def fit(model, batch):
    return {"loss": (model(batch[0]) - batch[1]).square().mean()}


class Scaled(Dataset):
    """It opens its table at the first read, remembers its samples, and counts its reads."""

    def __init__(self):
        self.scale, self.labels = 1.0, table()[1]
        self.file, self.memo, self.reads = None, {}, 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.file is None:
            self.file = table()[0]
        self.reads += 1
        row = self.memo.setdefault(index, self.file[index])
        return row * self.scale + SETTINGS["shift"], self.labels[index]


class Staged(Scaled):
    """Each stage follows from all earlier ones, and from a random draw."""

    def set_epoch(self, epoch):
        self.scale *= 1 + epoch / 4 + random.random() / 8


class StagedTogether(Staged):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class StagedRows(TensorDataset):
    def __init__(self):
        super().__init__(*table())

    def set_epoch(self, epoch):
        self.tensors = (table()[0] * (1 + epoch), self.tensors[1])


class Growing(Scaled):
    def set_epoch(self, epoch):
        self.size = 8 * (1 + epoch)

    def __len__(self):
        return self.size


def shared(kind):
    """`train` and `val` are parts of one dataset, which `train` reaches twice."""
    whole = globals()[kind]()
    train = ConcatDataset([Subset(whole, range(8)), Subset(whole, range(8, 16))])
    if kind == "StagedTogether":
        train = Subset(whole, range(16))
    return {"train": train, "val": Subset(whole, range(16, 24))}


class Weighted:
    def __init__(self):
        self.weights = torch.ones(24)

    def __call__(self, dataset, epoch, generator):
        weights = self.weights if epoch else torch.ones(24)
        return torch.multinomial(weights, 24, replacement=True, generator=generator)


def plain():
    return {"train": Scaled(), "val": Scaled(), "sampler": Weighted()}


class Meddling:
    def __init__(self, does):
        self.does = does

    def setup(self, model, run):
        DATA.update(run.data)

    def __call__(self, model, batch):
        if self.does == "weights":
            DATA["sampler"].weights[:12] *= 1.5
        return fit(model, batch)

    def before_training(self, model, progress):
        if self.does == "reads":
            DATA["train"].scale = 2.0

    def before_epoch(self, model, progress):
        if self.does == "scale":
            DATA["train"].scale = 1.0 + progress.epoch
        if self.does == "global":
            SETTINGS["shift"] = progress.epoch / 4
        if self.does == "reads":
            DATA["val"].last_epoch = progress.epoch
            DATA["val"][progress.epoch]

    def after_step(self, model, progress):
        if self.does == "label" and progress.step == 4:
            DATA["train"].labels[17] = 0

    def before_split(self, model, progress):
        if self.does == "switch":
            DATA["val"].scale = 2.0

    def after_split(self, model, progress):
        DATA["val"].scale = 1.0


class Rescaling:
    def on_validation(self, run):
        run.data["train"].scale *= 2


class Streamed(IterableDataset):
    def __init__(self):
        self.scale, self.position = 1.0, 0

    def __iter__(self):
        for self.position, (row, label) in enumerate(zip(*table(), strict=True)):
            yield row * self.scale, label


def streamed():
    return {"train": Streamed(), "val": Scaled()}


class OwnGenerator(Scaled):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def __getitem__(self, index):
        return super().__getitem__(index)[0] + self.generator.random(), self.labels[index]


def unrepeatable():
    return {"train": OwnGenerator(), "val": Scaled()}


class Ready(Dataset):
    """It has no `__getitem__`, and gives whole batches."""

    def __init__(self):
        self.inputs, self.labels = table()

    def __len__(self):
        return 24

    def __getitems__(self, indices):
        return self.inputs[indices], self.labels[indices]


class ReadyOrSingle(Ready):
    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def ready(kind):
    return {"train": Subset(globals()[kind](), range(8, 24)), "collate": lambda batch: batch}


def part_of_split(part):
    return random_split(TensorDataset(*table(50)), [40, 10])[part]


def growing():
    return {"train": Growing()}


class Reads:
    def on_validation(self, run):
        run.data["train"][run.step]
