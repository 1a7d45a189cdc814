"""A user's models and data that stand for large ones."""

import itertools
import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

if __package__:
    from .lab import note
else:
    from lab import note


class Attending(nn.Module):
    """Uses the memory twice, and has batch norm, dropout and draws of NumPy's."""

    def __init__(self, width):
        super().__init__()
        self.key, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.norm, self.batch_norm = nn.LayerNorm(width), nn.BatchNorm1d(width)
        self.rare, self.dropout = nn.Linear(width, width), nn.Dropout(0.1)

    def forward(self, hidden, *, memory):
        mixed = self.key(memory).sigmoid() * self.value(memory) * (1 + np.random.rand() / 10)
        if random.random() < 0.3:
            mixed = self.rare(mixed)
        return hidden + self.dropout(self.batch_norm(self.norm(hidden) + mixed)), memory


class Decoder(nn.Module):
    """Its blocks share an input, and the first is called twice."""

    def __init__(self, width=13):
        super().__init__()
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 3)
        self.blocks = nn.ModuleList(Attending(width) for _ in range(3))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def predict(self, x):
        hidden = memory = self.first(x)
        for block in [*self.blocks, self.blocks[0]]:
            hidden, memory = block(hidden, memory=memory)
        return self.last(hidden) * self.scale


class DecoderWithZeroHead(Decoder):
    """Its first gradient is zero in all blocks."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.last.weight)


class Forgetful(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3), nn.Tanh())
        self.seen = []

    def forward(self, x):
        self.seen.append(None)
        return super().forward(x) * len(self.seen)


class Unrepeatable(nn.Sequential):
    def __init__(self):
        super().__init__(Forgetful())

    predict = nn.Sequential.forward


class Tallying(nn.Linear):
    """Adds to a buffer that is not stored, as a router counts its experts' load."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("load", torch.zeros(3), persistent=False)

    def forward(self, x):
        self.load += x[0, :3]
        return super().forward(x).tanh()


class Tallied(Unrepeatable):
    def __init__(self):
        nn.Sequential.__init__(self, Tallying())


class Wide(nn.Module):
    """A base that may be frozen, with a small head. It notes whether this rank gave it values."""

    def __init__(self, layers=6, width=1024, frozen=False, keeps_a_draw=False):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.base = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.base.requires_grad_(not frozen)
        self.last = nn.Linear(width, 3)
        self.register_buffer("shift", torch.randn(3))
        self.register_buffer("norms", self.base[-1].weight.detach().norm(dim=1))
        self.factor = torch.rand(()).item() if keeps_a_draw else 1
        note("built", is_real=not self.base[-1].weight.is_meta)

    def predict(self, x):
        return self.last(self.base(self.first(x))) * self.factor + self.shift


class RollsTheBase:
    """A task whose hook swaps two rows of a frozen weight, which leaves their sum as it was."""

    def __call__(self, model, batch):
        return {"loss": (model.predict(batch["x"]) - batch["y"][0]).square().mean()}

    def after_step(self, model, progress):
        if progress.step == 2:
            model.base[0].weight.copy_(model.base[0].weight.roll(1, 0))


class SlowToWrite:
    """A callback under which the writing of any checkpoint after step 2 never ends."""

    def __init__(self):
        save = torch.save

        def save_early_steps(content, file, *others):
            if content.get("standing", {}).get("step", 0) > 2:
                time.sleep(1000)
            save(content, file, *others)

        torch.save = save_early_steps

    def on_start(self, run):
        pass


class Numbers(torch.utils.data.Dataset):
    def __init__(self, size, shard=None):
        self.size = size
        if shard:
            self.shard_sizes = [shard] * (size // shard) + [size % shard]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return point(index)


def point(index):
    x = torch.tensor([index % 7, index % 5, index % 3, 1.0]) / 7 + torch.rand(4) / 10
    return {"index": index, "x": x}


def noting(model, batch):
    note("passes", training=model.training, indices=batch["index"].tolist())
    x = batch["x"].float()
    return {"loss": (model.predict(x) - x[:, :3]).square().mean()}


class Stream(IterableDataset):
    """Shuffles with the global generator, and shards itself by rank and by worker."""

    def __init__(self, size=22):
        self.size, self.ranks = size, int(os.environ.get("WORLD_SIZE", 1))

    def __iter__(self):
        rank, worker = dist.get_rank() if dist.is_initialized() else 0, get_worker_info()
        own = itertools.count() if self.size is None else torch.randperm(self.size).tolist()
        own = itertools.islice(own, rank, None, self.ranks)
        own = itertools.islice(own, worker.id, None, worker.num_workers) if worker else own
        return map(point, own)


class Counting(Stream):
    """Its order follows from how often it has been read."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return map(point, np.roll(np.arange(self.size), self.passes).tolist())


class Bookmarked(Stream):
    """Notes each sample that it makes."""

    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < self.size:
            note("made", index=self.position)
            self.position += 1
            yield point(self.position - 1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class Sticking(Bookmarked):
    """Begins every pass from the state that it has loaded."""

    def __iter__(self):
        for index in range(self.start, self.size):
            self.position = index + 1
            yield point(index)


@dataclass(slots=True)
class Example:
    index: int


class Examples(Stream):
    """Of objects without tensors, in the order of a generator of its own."""

    def __init__(self):
        self.chance = random.Random(0)

    def __iter__(self):
        return map(Example, self.chance.sample(range(22), 22))


def collate_examples(examples):
    return torch.utils.data.default_collate([point(each.index) for each in examples])


class ByProcess(Stream):
    def __iter__(self):
        return map(point, range(os.getpid() % 1000, 2000))


class Once(Stream):
    def __init__(self, size=22):
        self.samples = map(point, range(size))

    def __iter__(self):
        return self.samples


class Breaking(Stream):
    def __iter__(self):
        for index in range(self.size):
            if index == 17 and Path("broken").exists():
                raise ConnectionError("planted in the stream")
            yield point(index)


def hugging_face(files, buffer=0):
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # five seconds after each shuffled pass
    stream = datasets.IterableDataset.from_parquet(files, cache_dir="cache")
    stream = stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream
    return stream.map(lambda row: point(row["index"]))
