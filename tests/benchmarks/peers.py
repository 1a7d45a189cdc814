"""The loops that a researcher would write instead. Run as a module, it times one of them."""

import ctypes
import functools
import json
import logging
import sys
import time
import warnings
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from app.data.fashion_mnist import FashionMNIST
from app.data.idx import read_idx
from app.models.cnn import CNN
from app.models.mlp import MLP

BATCH = 128
WARM_UP = 10
MODELS = {"mlp": MLP, "cnn": CNN}
STEPS = {"mlp": 400, "cnn": 50}
WORKERS = (0, 1, 2)


class PerSample(Dataset):
    """Fashion-MNIST with a pad-2 crop and a flip, one image at a time."""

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


class Clock:
    def __init__(self, steps):
        self.steps, self.done = steps, 0

    def tick(self):
        """After each step. True once enough of them have been timed."""
        self.done += 1
        if self.done == WARM_UP:
            self.began = time.perf_counter()
        if self.done == WARM_UP + self.steps:
            self.speed = self.steps * BATCH / (time.perf_counter() - self.began)
        return self.done >= WARM_UP + self.steps


def loop(model, optimizer, batches, clock, backward=torch.Tensor.backward):
    for images, labels in batches:
        backward(functional.cross_entropy(model(images), labels))
        optimizer.step()
        optimizer.zero_grad()
        if clock.tick():
            return


def fabric(model, optimizer, loader, clock):
    from lightning.fabric import Fabric

    runner = Fabric(accelerator="cpu", devices=1)
    model, optimizer = runner.setup(model, optimizer)
    loop(model, optimizer, runner.setup_dataloaders(loader), clock, runner.backward)


def accelerate(model, optimizer, loader, clock):
    from accelerate import Accelerator

    runner = Accelerator(cpu=True)
    loop(*runner.prepare(model, optimizer, loader), clock, runner.backward)


def trainer(model, optimizer, loader, clock):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return functional.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            clock.tick()

        def configure_optimizers(self):
            return optimizer

    # barebones turns off logging, checkpoints and the progress bar.
    steps = WARM_UP + clock.steps
    lightning.Trainer(accelerator="cpu", barebones=True, max_steps=steps).fit(Module(), loader)


def per_sample(peer, root):
    dataset = PerSample(root)
    for name, build in MODELS.items():
        for workers in WORKERS:
            model, clock = build([1, 28, 28], 10), Clock(STEPS[name])
            loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
            peer(model, torch.optim.AdamW(model.parameters(), 3e-3), loader, clock)
            yield f"{name} {workers}", clock.speed


def tuned(root):
    """samerun's pipeline by hand: whole batches, channels_last, fused AdamW, a tuned malloc."""
    for parameter in (-1, -3):
        ctypes.CDLL(None).mallopt(parameter, 1 << 30)
    data = FashionMNIST(root).train

    def batches():
        while True:
            for indices in torch.randperm(len(data))[: len(data) // BATCH * BATCH].split(BATCH):
                yield data.get_batch(indices, torch.randint(2**62, (BATCH,)))

    for name, build in MODELS.items():
        model = build([1, 28, 28], 10).to(memory_format=torch.channels_last)
        clock = Clock(tuned_steps(name))
        loop(model, torch.optim.AdamW(model.parameters(), 3e-3, fused=True), batches(), clock)
        yield f"{name} 0", clock.speed


def tuned_steps(model):
    return STEPS[model] * (5 if model == "mlp" else 2)


PEERS = {
    "plain torch": functools.partial(per_sample, loop),
    "Fabric": functools.partial(per_sample, fabric),
    "Lightning Trainer": functools.partial(per_sample, trainer),
    "Accelerate": functools.partial(per_sample, accelerate),
    "tuned plain torch": tuned,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(json.dumps(dict(PEERS[sys.argv[1]](sys.argv[2]))))
