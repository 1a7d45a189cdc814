"""Ordinary torch code of the kinds that trainers get wrong. tests/by_hand.py trains the same."""

import copy
import importlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 6


def points(size=24, seed=0):
    inputs = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def in_turn(dataset, epoch, generator):
    return torch.arange(len(dataset)).roll(3 * epoch)


class OpensLate(torch.utils.data.Dataset):
    """Opens its file on first use, and minds being read through another process's handle."""

    def __init__(self, kind="plain", size=24, opens_at_once=False):
        self.kind, self.size, self.handle, self.opener = kind, size, None, None
        self.path = f"rows-{kind}-{os.getpid()}"
        rows = points(size).tensors[0].numpy()
        if kind == "hdf5":
            import h5py

            with h5py.File(self.path, "w") as file:
                file["rows"] = rows
        elif kind == "lmdb":
            import lmdb

            with lmdb.open(self.path) as store, store.begin(write=True) as transaction:
                for index, row in enumerate(rows):
                    transaction.put(b"%d" % index, row.tobytes())
        else:
            rows.tofile(self.path)
        if opens_at_once:
            self.handle = self.open()

    def open(self):
        if self.kind == "hdf5":
            return importlib.import_module("h5py").File(self.path)["rows"]
        if self.kind == "lmdb":
            return importlib.import_module("lmdb").open(self.path, readonly=True).begin()
        return Path(self.path).open("rb", buffering=0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.handle is None:
            self.handle, self.opener = self.open(), os.getpid()
        assert self.opener in (None, os.getpid()) or self.kind == "careless", "a shared handle"
        if self.kind == "hdf5":
            row = self.handle[index]
        elif self.kind == "lmdb":
            row = np.frombuffer(self.handle.get(b"%d" % index), np.float32)
        else:
            self.handle.seek(4 * WIDTH * index)
            time.sleep(0.001)  # in which another worker may seek
            if self.opener not in (None, os.getpid()):
                self.wait_for_another_seek(4 * WIDTH * index)
            row = np.frombuffer(self.handle.read(4 * WIDTH).ljust(4 * WIDTH), np.float32)
        return torch.tensor(row), int(row[:3].argmax())

    def wait_for_another_seek(self, position):
        """Once in each worker, since on a busy machine they might never read at the same time."""
        self.opener, deadline = None, time.monotonic() + 3
        while self.handle.tell() == position and time.monotonic() < deadline:
            time.sleep(0.001)


class Caching(torch.utils.data.Dataset):
    """Keeps each sample as it was first augmented."""

    def __init__(self, size=24):
        self.points, self.cache = points(size), {}

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return self.cache.setdefault(index, inputs + torch.randn(WIDTH)), label


class Flawed(torch.utils.data.Dataset):
    """While a file `flaw` exists, the sample that it names fails, or has another shape."""

    def __init__(self, split, size=24, seed=0):
        self.split, self.points = split, points(size, seed)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        flaw = Path("flaw").read_text().split() if Path("flaw").exists() else []
        if flaw == [self.split, str(index), "shape"]:
            return inputs[:2], label
        if flaw == [self.split, str(index)]:
            raise KeyError("planted in the sample")
        return inputs, label


def layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(layer(), layer()), nn.Linear(WIDTH, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(3)


class FrozenTrunk(Plain):
    """And a norm layer whose gain is trained, while its statistics stay."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(layer(), nn.BatchNorm1d(WIDTH), nn.Dropout())
        self.trunk.requires_grad_(False).eval()
        self.norm = nn.BatchNorm1d(WIDTH).eval()

    def forward(self, inputs):
        return super().forward(self.norm(self.trunk(inputs)))


class Counting(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, inputs):
        self.steps += self.training
        self.at_step(int(self.steps))
        return super().forward(inputs)

    def at_step(self, step):
        pass


class UnfrozenLate(Counting):
    def __init__(self):
        super().__init__()
        self.head.requires_grad_(False)

    def at_step(self, step):
        if step == 5:
            self.head.requires_grad_(True)


class FrozenForAWhile(Counting):
    """Each change is made once, so a resumed run must remember it."""

    def at_step(self, step):
        if step in (2, 5):
            self.head.requires_grad_(step == 5)


class Momentum(Plain):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def follow(self):
        for slow, fast in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)

    def forward(self, inputs):
        if self.training:
            self.follow()
        return self.head(self.body(inputs) + self.teacher(inputs))


class MomentumAlways(Momentum):
    def forward(self, inputs):
        self.follow()
        return self.head(self.body(inputs) + self.teacher(inputs))


class Centred(Plain):
    """Keeps a running mean of what it sees in a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, inputs):
        if self.training:
            self.centre.data.lerp_(inputs.mean(0), 0.3)
        return super().forward(inputs - self.centre)


class ExtraState(Plain):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * (1 + self.calls / 10)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class StartsAsNone(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, inputs):
        if self.mean is None:
            self.mean = inputs.mean(0)
        return super().forward(inputs - self.mean)


class Queue(Plain):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("queue", torch.zeros(4, WIDTH), persistent)

    def forward(self, inputs):
        self.queue.copy_(torch.cat([inputs, self.queue])[:4])
        return super().forward(inputs)


class Table(Plain):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(40, WIDTH, **options)

    def forward(self, inputs):
        return super().forward(inputs + self.table((inputs.abs() * 15).long() % 40).mean(1))


class MaxNorm(Table):
    def __init__(self):
        super().__init__(max_norm=1.0)


class Sparse(Table):
    def __init__(self):
        super().__init__(sparse=True)
        self.unused_table = nn.Embedding(5, 2, sparse=True)


class Reentrant(Plain):
    def forward(self, inputs):
        return self.head(checkpoint(self.body[1], self.body[0](inputs), use_reentrant=True))


class Experts(Plain):
    """Each sample chooses its block, and a block that none chooses is not run."""

    def forward(self, inputs):
        hidden, choices = torch.zeros_like(inputs), (inputs[:, 0] > 0.5).long()
        for number, expert in enumerate(self.body):
            if (choices == number).any():
                hidden[choices == number] = expert(inputs[choices == number])
        return self.head(hidden)


class Routed(Plain):
    """A micro-batch's first sample chooses the block for all."""

    def forward(self, inputs):
        return self.head(self.body[int(inputs[0, 0] > 0)](inputs))


class Merging(Plain):
    """As LoRA's layers: in eval mode, a change is merged into a frozen weight."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(WIDTH), requires_grad=False)
        self.change, self.is_merged = nn.Parameter(torch.randn(WIDTH)), False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.base.data += self.change.data * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs * (self.base if self.is_merged else self.base + self.change))


class Masked(Plain):
    """As in PixelCNN. A second pass changes nothing more."""

    def forward(self, inputs):
        self.head.weight.data[:, 0] = 0
        return super().forward(inputs)


class ClampedLate(Plain):
    """As CLIP's temperature, whose bound is reached only after the audited steps."""

    def forward(self, inputs):
        self.head.bias.data.clamp_(max=0.45)
        return super().forward(inputs)


class RoutedWithinCheckpoint(Plain):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in "ab"})

    def forward(self, inputs):
        expert = self.experts["a" if inputs[0, 0] > 0 else "b"]
        return self.head(checkpoint(expert, self.body(inputs), use_reentrant=True))


def quantized():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(WIDTH, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class StrayHead:
    def __init__(self):
        self.head = nn.Linear(3, 3)

    def __call__(self, model, batch):
        return {"loss": functional.cross_entropy(self.head(model(batch[0])), batch[1])}


def of_library(parameters, name):
    return importlib.import_module("pytorch_optimizer").load_optimizer(name)(parameters, lr=0.01)


def classify(model, batch):
    return {"loss": functional.cross_entropy(model(batch[0]), batch[1])}


def penalised(model, batch):
    """With a penalty on each sample's gradient by its input."""
    inputs, labels = batch[0].clone().requires_grad_(model.training), batch[1]
    losses = functional.cross_entropy(model(inputs), labels, reduction="none")
    if model.training:
        (slopes,) = torch.autograd.grad(losses.sum(), inputs, create_graph=True)
        losses = losses + slopes.square().sum(1)
    return {"loss": losses.mean()}


def faulty(model, batch, what, indices):
    """In the micro-batches that hold one of those training samples."""
    loss = classify(model, batch)["loss"]
    if model.training and any((batch[0].cpu() == points()[i][0]).all(1).any() for i in indices):
        root_of_zero = (0 * model.head.bias.sum()).sqrt()
        loss = loss + {"gradient": root_of_zero, "loss": torch.inf}[what]
    return {"loss": loss}


class HidesAnOptimizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(WIDTH, 1)
        self.optimizer = torch.optim.Adam(self.critic.parameters())

    def forward(self, model, batch):
        if self.training:
            self.critic(batch[0]).mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return classify(model, batch)


class HidesATeacher:
    teacher = None

    def __call__(self, model, batch):
        self.teacher = self.teacher or copy.deepcopy(model).requires_grad_(False)
        self.teacher.head.bias.lerp_(model.head.bias.detach(), 0.5)
        return classify(model, batch)


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def adam(parameters, lr=0.05):
    return torch.optim.Adam(parameters, lr, eps=1e-2)  # which keeps rounding from growing


class Pair(torch.optim.Optimizer):
    """Two optimizers behind one, which shares their groups."""

    def __init__(self, parameters, lr=0.05):
        self.inner = self.divide(list(parameters), lr)
        super().__init__([group for each in self.inner for group in each.param_groups], {})

    def divide(self, parameters, lr):
        matrices, rest = ([p for p in parameters if (p.ndim > 1) == kind] for kind in (True, False))
        return [sgd(matrices, lr), adam(rest, lr)]

    def step(self):
        for each in self.inner:
            each.step()


class PairWithOwnState(Pair):
    def state_dict(self):
        return {"both": [each.state_dict() for each in self.inner]}

    def load_state_dict(self, state):
        for each, part in zip(self.inner, state["both"], strict=True):
            each.load_state_dict(part)


class MuonBesideAdam(PairWithOwnState):
    def divide(self, parameters, lr):
        matrices, rest = ([p for p in parameters if (p.ndim > 1) == kind] for kind in (True, False))
        return [torch.optim.Muon(matrices, lr), adam(rest, lr)]


class SparseAdamBesideAdam(Pair):
    def divide(self, parameters, lr):
        tables = [p for p in parameters if len(p) in (40, 5)]
        rest = [p for p in parameters if len(p) not in (40, 5)]
        return [torch.optim.SparseAdam(tables, lr, eps=1e-2), adam(rest, lr)]


class Decaying(torch.optim.Optimizer):
    """Has no `lr`, counts its steps in an attribute, and keeps a whole number for each weight."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": None})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["updates"] = state.get("updates", torch.tensor(2**40)) + 1
                parameter.sub_(parameter.grad, alpha=0.1 * int(state["updates"] % 7) / self.count)


class AdaptsItsRate(torch.optim.SGD):
    def step(self):
        super().step()
        for group in self.param_groups:
            group["lr"] *= 0.7


def adapting(parameters):
    return AdaptsItsRate(parameters, 0.3)


def lookahead(parameters):
    from pytorch_optimizer import Lookahead

    return Lookahead(adam(parameters), k=4)


def madgrad(parameters):
    from pytorch_optimizer import MADGRAD

    return MADGRAD(parameters, lr=0.05, eps=1e-2)


def schedule_free(parameters):
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(parameters, lr=0.05, eps=1e-2)


def adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=None)


class Stopper:
    """A callback that signals its run to stop, which takes one more step on several ranks."""

    def __init__(self, after):
        self.after = after

    def on_step(self, run):
        if run.step == self.after:
            os.kill(os.getpid(), signal.SIGTERM)
