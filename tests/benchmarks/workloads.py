"""The four models, each with its data as a researcher would write it: one sample at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.data import Dataset

from app.data.characters import Characters
from app.data.fashion_mnist import FashionMNIST
from app.data.idx import read_idx
from app.data.runoff import Runoff
from app.models.cnn import CNN
from app.models.gpt import GPT
from app.models.lstm import BasinLSTM
from app.models.mlp import MLP

TRAINING_DAYS = ["1999-10-01", "2006-09-30"]


class Garments(Dataset):
    """Fashion-MNIST with a pad-2 crop and a flip."""

    classes = range(10)

    def __init__(self, root):
        self.images = read_idx(Path(root) / "train-images-idx3-ubyte.gz", 3)
        self.labels = read_idx(Path(root) / "train-labels-idx1-ubyte.gz", 1).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = torch.randint(5, (2,)).tolist()
        image = functional.pad(self.images[index], (2, 2, 2, 2))[top : top + 28, left : left + 28]
        if torch.rand(()) < 0.5:
            image = image.flip(1)
        return (image[None].float() - 72.9) / 90.0, self.labels[index]


class Passages(Dataset):
    def __init__(self, root):
        text = Path(root).read_text()
        numbers = {letter: number for number, letter in enumerate(sorted(set(text)))}
        self.tokens = torch.tensor([numbers[letter] for letter in text])

    def __len__(self):
        return len(self.tokens) - 64

    def __getitem__(self, index):
        return self.tokens[index : index + 64], self.tokens[index + 1 : index + 65]


class Years(Dataset):
    """The same windows as samerun's, made beforehand, which is the fastest that they can be."""

    def __init__(self, root):
        windows = Runoff(root, TRAINING_DAYS).train
        self.columns = _of_runoff(windows.get_batch(torch.arange(len(windows)), None))

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        return tuple(column[index] for column in self.columns)


def _of_runoff(batch):
    flow = (batch["flow"] - batch["flow_mean"]) / batch["flow_spread"]
    return batch["weather"], batch["basin"], flow


@dataclass
class Workload:
    place: str  # within the folder of all data
    overrides: str  # what makes samerun train it
    task: str
    model: Callable
    per_sample: Callable
    whole_batches: Callable
    as_tuple: Callable  # from one of those batches to the model's inputs and then the target
    loss: Callable
    batch: int = 128
    clip: float | None = None

    def loss_of(self, model, batch):
        return self.loss(model(*batch[:-1]), batch[-1])


def _fashion(name, model):
    return Workload(
        "fashion_mnist",
        f"data=fashion_mnist model={name} dataloader.batch_size=128 ~task.label_smoothing",
        "app.tasks.classification.Classification",
        lambda: model([1, 28, 28], 10),
        Garments,
        lambda root: FashionMNIST(root).train,
        tuple,
        functional.cross_entropy,
    )


WORKLOADS = {
    "MLP": _fashion("mlp", MLP),
    "CNN": _fashion("cnn", CNN),
    "LSTM": Workload(
        "camels_us",
        "experiment=runoff train.ema=null",
        "app.tasks.streamflow.Streamflow",
        lambda: BasinLSTM(5, 4),
        Years,
        lambda root: Runoff(root, TRAINING_DAYS).train,
        _of_runoff,
        functional.mse_loss,
        clip=1.0,
    ),
    "GPT": Workload(
        "tinyshakespeare.txt",
        "experiment=shakespeare",
        "app.tasks.next_token.NextToken",
        lambda: GPT(65, 64),
        Passages,
        lambda root: Characters(root).train,
        lambda batch: (batch["inputs"], batch["targets"]),
        lambda logits, targets: functional.cross_entropy(logits.flatten(0, 1), targets.flatten()),
        batch=12,
        clip=1.0,
    ),
}
