"""Common habits of research code that keep something outside the `state_dict`."""

import collections
import itertools
import math
import queue
import threading

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

WIDTH = 6


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))


# What these keep does not change the loss.


class RotaryCache(Plain):
    """A table in a buffer that is not saved, which grows on demand, beside its length."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("cosines", torch.empty(0), persistent=False)

    def forward(self, inputs):
        if inputs.shape[1] > self.length:
            self.length = inputs.shape[1]
            cosines = torch.arange(self.length, device=inputs.device).cos()
            self.register_buffer("cosines", cosines, persistent=False)
        return super().forward(inputs * self.cosines[: inputs.shape[1]])


class MasksByLength(Plain):
    def __init__(self):
        super().__init__()
        self.masks = {}

    def forward(self, inputs):
        width = inputs.shape[1]
        if width not in self.masks:
            self.masks[width] = torch.ones(width, width, device=inputs.device).tril()
        return super().forward(inputs @ self.masks[width])


class StoredAttention(Plain):
    def forward(self, inputs):
        self.attention = self.body(inputs).softmax(1)
        self.for_plots = self.attention.detach().cpu().numpy()
        return self.head(inputs * self.attention)


class StoredAuxiliaryLoss(Plain):
    def forward(self, inputs):
        hidden = self.body(inputs)
        self.penalty = hidden.square().mean(1, keepdim=True)
        return self.head(hidden) * (1 - self.penalty)


class FeaturesByHook(Plain):
    def __init__(self):
        super().__init__()
        self.features = features = []
        self.body[0].register_forward_hook(lambda _, __, output: features.append(output))

    def forward(self, inputs):
        self.features.clear()
        return self.head(self.body(inputs) + self.features[0])


class RecentNorms(Plain):
    def __init__(self):
        super().__init__()
        self.norms = collections.deque(maxlen=100)

    def forward(self, inputs):
        self.norms.append(float(inputs.norm()))
        return super().forward(inputs)


class LargeLog(Plain):
    def __init__(self):
        super().__init__()
        self.log, self.unused = torch.zeros(200_000, WIDTH), self.parameters()

    def forward(self, inputs):
        self.log[: len(inputs)] = inputs
        return super().forward(inputs)


class BackgroundWriter(Plain):
    """Hands values to a thread, as a tracker does."""

    def __init__(self):
        super().__init__()
        self.pending = queue.Queue()
        threading.Thread(target=self.write, daemon=True).start()

    def write(self):
        while True:
            self.pending.get()
            self.pending.task_done()

    def forward(self, inputs):
        self.pending.put(len(inputs))
        self.pending.join()
        return super().forward(inputs)


class WeightNorm(Plain):
    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.head)


class Pruned(Plain):
    def __init__(self):
        super().__init__()
        prune.l1_unstructured(self.head, "weight", 0.3)


class Recurrent(Plain):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, WIDTH, batch_first=True)

    def forward(self, inputs):
        self.lstm.flatten_parameters()
        return super().forward(self.lstm(inputs[..., None])[0][:, -1])


HARMLESS = [
    RotaryCache,
    MasksByLength,
    StoredAttention,
    StoredAuxiliaryLoss,
    FeaturesByHook,
    RecentNorms,
    LargeLog,
    BackgroundWriter,
    WeightNorm,
    Pruned,
    Recurrent,
]

# What these keep changes what they learn.


class HiddenState(StoredAttention):
    """Truncated backpropagation through time, beside state that does not matter."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(WIDTH, WIDTH), None

    def forward(self, inputs):
        before = None if self.hidden is None else self.hidden.detach().mean(0).expand_as(inputs)
        hidden = self.cell(inputs, before)
        if self.training:
            self.hidden = hidden
        return super().forward(hidden)


class CountsValidationToo(Plain):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * (2 if self.calls % 3 == 0 else 1)


class LargeBankInBothModes(Plain):
    def __init__(self):
        super().__init__()
        self.bank = np.zeros((200_000, WIDTH), np.float32)

    def forward(self, inputs):
        self.bank[-1] += inputs.mean(0).numpy() / 10
        return super().forward(inputs - torch.tensor(self.bank[-1]))


class TakesFromAnIterator(Plain):
    def __init__(self):
        super().__init__()
        self.sources = {"scales": itertools.cycle([1.0, 2.0, 0.5])}

    def forward(self, inputs):
        return super().forward(inputs) * next(self.sources["scales"])


class LateSwitch(Plain):
    """The count changes the loss only after the run has been stopped."""

    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs) * (2 if self.calls > 5 else 1)


class GradientReversal(Plain):
    """The count never changes the loss, only the gradient."""

    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        hidden = self.body(inputs)
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: -math.tanh(self.calls / 4) * gradient)
        return self.head(hidden)


class InitialisedByData(Plain):
    def __init__(self):
        super().__init__()
        self.shift, self.is_initialised = nn.Parameter(torch.zeros(WIDTH)), False

    def forward(self, inputs):
        if not self.is_initialised:
            self.shift.data.copy_(inputs.mean(0))
            self.is_initialised = True
        return super().forward(inputs - self.shift)


class UnsavedMean(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.mean(0), 0.5)
        return super().forward(inputs - self.mean)


class LargeBank(Plain):
    def __init__(self):
        super().__init__()
        self.bank = torch.zeros(200_000, WIDTH)

    def forward(self, inputs):
        if self.training:
            self.bank[-1] += inputs.mean(0)
        return super().forward(inputs - self.bank[-1])


CARRYING = [HiddenState, LateSwitch, GradientReversal, InitialisedByData, UnsavedMean, LargeBank]


class OwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, inputs):
        noise = self.generator.normal(size=inputs.shape) if self.training else 0
        return super().forward(inputs + torch.tensor(noise).to(inputs))


# These tasks' losses are means over samples.


def bare_loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def noisy_inputs(model, batch):
    return bare_loss(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))


def mixup(model, batch):
    (inputs, labels), share = batch, np.random.beta(1, 1)
    order = torch.randperm(len(inputs))
    mixed = share * inputs + (1 - share) * inputs[order]
    losses = [bare_loss(model, (mixed, each)) for each in (labels, labels[order])]
    return share * losses[0] + (1 - share) * losses[1]


def own_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(batch[0]).square().mean()


def of_a_fixed_size(model, batch):
    return model(batch[0].view(4 if model.training else 10, WIDTH)).square().mean()


def counted_labels(model, batch):
    return {"loss": masked_labels(model, batch), "weight": (batch[1] != 0).sum()}


# These are not.


def masked_labels(model, batch):
    losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    counts = batch[1] != 0
    return (losses * counts).sum() / counts.sum().clamp(min=1)


def class_weights(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], torch.tensor([1.0, 2.0, 5.0]))


def random_sum(model, batch):
    return (model(batch[0] + 0.01 * torch.randn_like(batch[0])) - 1).square().sum()


def contrastive(model, batch):
    outputs = model(batch[0])
    return functional.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


def masking_collate(samples):
    """Gives each sample 20 labels, of which a random half is masked, as for a language model."""
    inputs = torch.stack([inputs for inputs, _ in samples])
    labels = torch.randint(3, (len(inputs), 20))
    return inputs, labels.masked_fill(torch.rand(labels.shape) < 0.5, -100)


def masked_tokens(model, batch):
    return functional.cross_entropy(model(batch[0])[..., None].expand(-1, -1, 20), batch[1])


class Normed(Plain):
    def __init__(self):
        super().__init__()
        self.body.extend([nn.BatchNorm1d(WIDTH), nn.Dropout()])


class Prompted(Plain):
    def __init__(self):
        super().__init__()
        self.prompt = nn.Parameter(torch.zeros(WIDTH))
        self.body.append(nn.Dropout()).requires_grad_(False).eval()

    def forward(self, inputs):
        return super().forward(inputs + self.prompt)
