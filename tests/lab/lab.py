"""A user's own code: ordinary torch, with switches that plant the faults that tests look for."""

import ctypes
import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn
from torch.nn import functional


def rank():
    return int(os.environ.get("RANK", 0))


def note(kind, **fields):
    """Leave a line in the working directory for the test to read."""
    with Path(f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"rank": rank(), "pid": os.getpid(), **fields}) + "\n")


def linger(what):
    """LAB_SLOW is "what:seconds"."""
    slow, _, given = os.environ.get("LAB_SLOW", "").partition(":")
    if slow == what:
        note(what)
        time.sleep(float(given))


class Points(torch.utils.data.Dataset):
    """Samples 0 to 4 of every 11 have no observed target, so some slices weigh nothing."""

    def __init__(self, size=23, offset=0, noise=0.0, generator="global", fails_at=None):
        size = int(os.environ.get("LAB_SIZE", size))
        linger("building")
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
        if os.environ.get("LAB_HANGS_AT") == str(index):
            make_trouble("hang")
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
        self.trouble, self.weighted = trouble, weighted
        # A number in an attribute would be tried and saved by the run, as state of the task.
        self.count_pass = itertools.count(1).__next__

    def __call__(self, model, batch):
        outcome = fit(model, batch, self.weighted)
        if not model.training:
            linger("validating")
            return outcome
        passes = self.count_pass()
        linger("training")
        if passes == 1:
            note("ranks")
        # A test holds the run to be sure that it is still under way.
        while Path("hold").exists() and passes > 3:
            time.sleep(0.05)
        if "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(float(os.environ.get("LAB_PAUSE", 0)))
        what, at, where = (self.trouble or os.environ.get("LAB_TROUBLE", "none:0:0")).split(":")
        if (passes, rank()) == (int(at), int(where)):
            if what == "raise":
                raise ZeroDivisionError("planted in the task")
            if what == "memory":
                raise torch.OutOfMemoryError("planted out of memory")
            if what == "nan":
                return outcome | {"loss": outcome["loss"] * float("nan")}
            make_trouble(what)
        return outcome


def make_trouble(what):
    if what == "leak":
        torch.set_default_dtype(torch.float64)
    elif what == "hang":
        time.sleep(1000)
    elif what == "freeze":  # in C, with the interpreter's lock held, and deaf to signals
        list(map(ctypes.PyDLL(None).sleep, [1] * 1000))
    elif what == "breakpoint":
        breakpoint()
    else:
        os.kill(os.getpid(), getattr(signal, what))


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


class Cramped:
    """`fit`, which runs out of memory on more samples than LAB_ROOM allows.

    That is "where:most:rank:step": in the forward or backward pass, on that rank or any, and from
    the step on that `Steps` has announced.
    """

    step = 0

    def __call__(self, model, batch):
        where, most, only, step = os.environ.get("LAB_ROOM", "nowhere:0:any:0").split(":")
        # Made first, so its backward comes last, when the other gradients have been added.
        late = RunsOut.apply(model.scale)
        outcome = fit(model, batch, weighted=True)
        is_tight = len(batch["x"]) > int(most) and only in ("any", str(rank()))
        if is_tight and Cramped.step >= int(step):
            if where == "forward" or (where == "evaluation" and not model.training):
                run_out()
            if where == "backward" and model.training:
                outcome["loss"] = outcome["loss"] + 0 * late
        return outcome


def run_out():
    raise torch.OutOfMemoryError("planted out of memory")


class RunsOut(Unsteady):
    @staticmethod
    def backward(context, gradient):
        run_out()


class Steps:
    every_rank = True

    def on_step(self, run):
        Cramped.step = run.step


def on_a_small_machine(**arguments):
    """Points, which are built before any probe. From then on the machine has 4 GiB to give."""
    real, end = psutil.virtual_memory(), psutil.Process().memory_info().data + 2**32
    psutil.virtual_memory = lambda: real._replace(
        available=end - psutil.Process().memory_info().data
    )
    return Points(**arguments)


class Greedy(Net):
    """Really asks for 128 MiB a sample, and writes none of it."""

    def predict(self, x):
        torch.empty(len(x), 2**27, dtype=torch.uint8)
        return super().predict(x)


class Slow(Points):
    """Waits for each sample, as for a disk, or works for it, as in decoding."""

    def __init__(self, size=4000, wait=0.0, work=0.0, held=0, **arguments):
        super().__init__(size, **arguments)
        self.wait, self.work, self.held, self.ballast = wait, work, held, None

    def __getitem__(self, index):
        time.sleep(self.wait)
        until = time.thread_time() + self.work
        while time.thread_time() < until:
            pass
        if self.held and self.ballast is None and torch.utils.data.get_worker_info():
            self.ballast = np.ones(self.held, np.uint8)
        return super().__getitem__(index)


class Seeded(Points):
    """Has a generator of its own, as albumentations does."""

    def get_sample(self, index, seed):
        sample = self[index]
        return sample | {"x": sample["x"] + np.random.default_rng(seed).normal()}


class Rarely(Points):
    def draw(self):
        return np.random.rand() + random.random() if torch.rand(()) < 0.05 else 0.0


class Ranked:
    """With metrics that are no means over batches, one of them from torchmetrics."""

    def __call__(self, model, batch):
        outputs = {"index": batch["index"], "score": model.predict(batch["x"])[:, 0]}
        return fit(model, batch) | {"outputs": outputs | {"target": batch["y"][0][:, 0]}}

    def score_split(self, outputs):
        from torchmetrics.classification import BinaryAUROC

        auroc = BinaryAUROC(sync_on_compute=False)
        auroc.update(outputs["score"].sigmoid(), outputs["target"] > 0)
        in_order = torch.equal(outputs["index"], torch.arange(13))
        return {"auroc": auroc.compute(), "median": outputs["score"].median(), "whole": in_order}


class Diary:
    """A callback with state, which notes each call."""

    def __init__(self):
        self.losses = []

    def on_start(self, run):
        note("calls", method="start", step=run.step, known=len(self.losses))

    def on_step(self, run):
        self.losses.append(run.metrics["train/loss"])
        torch.rand(3)  # must disturb nothing
        run.log({"mean_loss": sum(self.losses) / len(self.losses)})

    def on_validation(self, run):
        from matplotlib.figure import Figure

        run.log({"remark": f"**{run.metrics['val/loss']:.2f}**", "drawing": Figure((1, 1))})

    def on_log(self, run):
        note("tracked", step=run.step, names=list(run.metrics))

    def on_end(self, run):
        has_weights = (run.folder / "weights.pt").exists()
        note("calls", method=run.status, step=run.step, known=len(self.losses) * has_weights)

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Prober:
    def __init__(self, every_rank=True):
        self.every_rank = every_rank

    def on_validation(self, run):
        run.log({"probe": run.with_model(lambda model: model.predict(torch.ones(1, 4)).sum())})


class Misspelt:
    def on_validaton(self, run):
        pass


class Wordy(Net):
    """Has a large table, of which a step uses one row."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.table = nn.Parameter(torch.zeros(500_000, 4))
        self.register_buffer("statistics", torch.zeros(10_000_000))

    def predict(self, x):
        return super().predict(x + self.table[0])


def switches(model, batch):
    """Classifies, and reports as metrics what `compile` and `channels_last` have done."""
    inputs, labels = batch
    filters = [parameter for parameter in model.parameters() if parameter.ndim == 4]
    return {
        "loss": functional.cross_entropy(model(inputs), labels),
        "compile": float(torch.compiler.is_compiling()),
        "channels_last": float(inputs.stride(1) == 1),
        "filters_last": float(bool(filters) and filters[-1].stride(1) == 1),
    }


def asking_points(**arguments):
    """Points. From then on, each module of samerun's that reads the strategy's name is noted."""
    from app.config.schema import Strategy
    from app.core.distributed.placement import Placement

    def spy(owner, name):
        if name in ("name", "strategy", "backend"):
            note("askers", module=sys._getframe(1).f_globals["__name__"])
        return object.__getattribute__(owner, name)

    Strategy.__getattribute__ = Placement.__getattribute__ = spy
    return Points(**arguments)
