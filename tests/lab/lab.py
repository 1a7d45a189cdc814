"""A user's own code: ordinary torch, with switches that plant the faults that tests look for."""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def rank():
    return int(os.environ.get("RANK", 0))


def note(kind, **fields):
    """Leave a line in the working directory for the test to read."""
    with Path(f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"rank": rank(), "pid": os.getpid(), **fields}) + "\n")


class Points(torch.utils.data.Dataset):
    """Samples 0 to 4 of every 11 have no observed target, so some slices weigh nothing."""

    def __init__(self, size=23, offset=0, noise=0.0, generator="global", fails_at=None):
        size = int(os.environ.get("LAB_SIZE", size))
        source = torch.Generator().manual_seed(offset)
        self.inputs = torch.randn(size, 4, generator=source)
        self.targets = torch.randn(size, 3, generator=source)
        self.observed = (torch.rand(size, 3, generator=source) < 0.7).float()
        self.observed[torch.arange(size) % 11 < 5] = 0
        self.noise, self.generator, self.fails_at = noise, generator, fails_at
        self.own_generator = np.random.default_rng(0)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if index == self.fails_at:
            raise KeyError("planted in the dataset")
        draw = self.draw() if self.noise else 0.0
        return {
            "index": index,
            "x": self.inputs[index] + self.noise * draw,
            "y": (self.targets[index], self.observed[index]),
            "draw": draw,
        }

    def draw(self):
        if self.generator == "unseeded":
            return np.random.default_rng().random()
        if self.generator == "own":
            return self.own_generator.random()
        # A mean of this many values has other bits on another number of threads.
        return torch.rand(50_000).mean().item() + np.random.rand() + random.random()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from range(3)


def rotated(dataset, epoch, generator):
    """An order that a reference can follow, with one repeat."""
    return [(index + 3 * epoch) % len(dataset) for index in range(len(dataset) + 1)]


def growing(dataset, epoch, generator):
    return range(8 + epoch)


class Net(nn.Module):
    """Blocks, tied weights, a scalar, a frozen layer and a layer that is never used."""

    def __init__(self, width=7, dropout=0.0, norm=False, fault=None):
        super().__init__()
        self.first = nn.Linear(4, width).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, width),
                nn.BatchNorm1d(width) if norm else nn.Identity(),
                nn.Tanh(),
                nn.Dropout(dropout),
            )
            for _ in range(4)
        )
        self.blocks[3][0].weight = self.blocks[2][0].weight
        self.last = nn.Linear(width, 3)
        self.spare = nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.fault, self.calls = fault, 0
        if fault == "unseeded weights":
            self.last.bias.data += np.random.default_rng().random()

    def predict(self, x):
        hidden = self.first(x)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        if self.fault == "hidden state" and self.training:
            self.calls += 1
            hidden = hidden * (1 + self.calls / 10)
        if self.fault == "kernel" and self.training:
            hidden = Unsteady.apply(hidden)
        return self.last(hidden) * self.scale


class Unsteady(torch.autograd.Function):
    """Like a kernel that adds atomically: its backward pass varies in the last digits."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 + 1e-4 * random.SystemRandom().random())


def fit(model, batch, weighted=False, early_return=False, boost=1):
    targets, observed = batch["y"]
    # Inputs are missing where all the targets are.
    missing = float("nan") if weighted and not observed.any() else 0
    errors = model.predict(batch["x"] + missing).float() - targets
    if not weighted:
        return {"loss": errors.square().mean(), "mae": errors.abs().mean()}
    count = observed.sum()
    if early_return and count == 0:
        return {"loss": torch.tensor(float("nan")), "weight": 0}
    return {
        "loss": (errors.square() * observed).sum() / count,
        "mae": (errors.abs() * observed).sum() / count,
        "weight": count * boost,
    }


class Tempered(nn.Module):
    """A task with state of its own."""

    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(1))
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, model, batch):
        self.passes = self.passes + 1
        error = fit(model, batch)["loss"] * (1 + self.passes / 100)
        return {"loss": error * (-self.log_variance).exp() + self.log_variance}


class Spy:
    """Notes what each pass sees."""

    def __init__(self, tag=""):
        self.tag = tag

    def __call__(self, model, batch):
        local = [
            getattr(p, "to_local", lambda p=p: p)().numel() for p in model.blocks[0].parameters()
        ]
        note(
            "passes",
            tag=self.tag,
            training=model.training,
            indices=batch["index"].tolist(),
            draws=batch["draw"].tolist(),
            dropout=functional.dropout(torch.ones(64), 0.5).tolist(),
            first_weight=model.first.weight.sum().item(),
            block_size=sum(local),
            dtype=str(model.first(batch["x"]).dtype),
            cudnn=[
                getattr(torch.backends.cudnn, n) for n in ("enabled", "benchmark", "deterministic")
            ],
            deterministic=torch.are_deterministic_algorithms_enabled(),
            threads=torch.get_num_threads(),
        )
        return fit(model, batch)


class Troubled:
    """`fit`, with trouble that the environment plants, so that the experiment stays the same.

    LAB_TROUBLE is "what:pass:rank", counting this process's training passes from 1.
    """

    def __init__(self, trouble=None, weighted=False):
        self.trouble, self.weighted, self.passes = trouble, weighted, 0

    def __call__(self, model, batch):
        outcome = fit(model, batch, self.weighted)
        if not model.training:
            return outcome
        self.passes += 1
        if self.passes == 1:
            note("ranks")
        # A test holds the run to be sure that it is still under way.
        while Path("hold").exists() and self.passes > 3:
            time.sleep(0.05)
        if "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(float(os.environ.get("LAB_PAUSE", 0)))
        what, at, where = (self.trouble or os.environ.get("LAB_TROUBLE", "none:0:0")).split(":")
        if (self.passes, rank()) == (int(at), int(where)):
            if what == "raise":
                raise ZeroDivisionError("planted in the task")
            if what == "memory":
                raise torch.OutOfMemoryError("planted out of memory")
            if what == "nan":
                return outcome | {"loss": outcome["loss"] * float("nan")}
            if what == "leak":
                torch.set_default_dtype(torch.float64)
            else:
                os.kill(os.getpid(), getattr(signal, what))
        return outcome


def without_loss(model, batch):
    return {"error": fit(model, batch)["loss"]}


def weight_penalty(model, batch):
    return {"loss": fit(model, batch)["loss"] + sum(p.square().sum() for p in model.parameters())}


def matrices_decay(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trainable if p.ndim > 1]},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0, "lr": 0.02},
    ]


def halving(step, total_steps):
    return 0.5 ** (2 * step / total_steps)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, batch_first=True)
        self.last = nn.LazyLinear(3)

    def forward(self, x):
        return self.last(self.lstm(x.unsqueeze(2))[0][:, -1])

    predict = forward


def broken_model(**arguments):
    return {}["planted in the constructor"]
