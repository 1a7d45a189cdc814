"""Models with batch norm, each with its loss. On whole batches they are plain torch."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# A norm of a few samples magnifies rounding, unless its epsilon is large.
EPS = 0.1


class Convolutions(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), norm(4, EPS), nn.ReLU(True))
        self.residual = nn.Sequential(nn.Conv2d(4, 4, 1), norm(4, EPS, momentum=None), nn.Tanh())
        self.blocks = nn.Sequential(nn.Flatten(), nn.Linear(24, 5))
        self.last = nn.BatchNorm1d(5, EPS, affine=False)
        self.head = nn.Linear(5, 3)

    def features(self, inputs):
        hidden = self.first(inputs.view(-1, 1, 2, 3))
        return self.last(self.blocks(hidden + self.residual(hidden)))

    def forward(self, inputs):
        return self.head(self.features(inputs))

    def loss(self, inputs, labels):
        return {"loss": functional.cross_entropy(self(inputs), labels)}


class WithActivation(nn.SyncBatchNorm):
    def forward(self, inputs):
        return super().forward(inputs).sin()


class Subclassed(Convolutions):
    def __init__(self):
        super().__init__(WithActivation)


class Synced(Convolutions):
    def __init__(self):
        super().__init__()
        nn.SyncBatchNorm.convert_sync_batchnorm(self)


class PartlyFrozen(Convolutions):
    """One layer is in eval mode, and the first one's input needs no gradient."""

    def __init__(self):
        super().__init__()
        self.first[0].requires_grad_(False)

    def train(self, mode=True):
        super().train(mode).residual[1].eval()
        return self


class FewLabels(Convolutions):
    """Some micro-batches have no label at all, and still affect the statistics."""

    def loss(self, inputs, labels):
        counts = inputs[:, 4] > 0.3
        losses = functional.cross_entropy(self(inputs), labels, reduction="none")
        return {"loss": losses[counts].mean(), "weight": counts.sum()}


class SomeRows(Convolutions):
    """A layer sees only some of the samples, and in some micro-batches none."""

    def __init__(self):
        super().__init__()
        self.of_some = nn.BatchNorm1d(2, EPS)

    def loss(self, inputs, labels):
        chosen = self.features(inputs)[inputs[:, 4] > 0.3, :4].reshape(-1, 2, 2)
        extra = self.of_some(chosen).sin().sum() / len(inputs)
        return {"loss": super().loss(inputs, labels)["loss"] + extra}


class Penalized(Convolutions):
    def loss(self, inputs, labels):
        inputs = inputs.clone().requires_grad_()
        logits = self(inputs)
        (slope,) = torch.autograd.grad(logits.square().sum(), inputs, create_graph=True)
        return {"loss": functional.cross_entropy(logits, labels) + 20 * slope.square().mean()}


class Checkpointed(Convolutions):
    def forward(self, inputs):
        return self.head(checkpoint(self.features, inputs, use_reentrant=False))


class Spectral(Convolutions):
    """It has another buffer that the forward pass writes."""

    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.residual[0])
        nn.utils.parametrizations.spectral_norm(self.head)


class Toggling(Convolutions):
    """It sets flags around a second call, and then puts them back."""

    def loss(self, inputs, labels):
        loss = super().loss(inputs, labels)["loss"]
        momentum, self.last.momentum = self.last.momentum, 0
        self.head.requires_grad_(False)
        flipped = functional.cross_entropy(self(inputs.flip(1)), labels)
        self.head.requires_grad_(True)
        self.last.momentum = momentum
        return {"loss": loss + flipped}


class ByHand(nn.BatchNorm2d):
    def forward(self, inputs):
        return inputs - inputs.mean((0, 2, 3), keepdim=True)


class WithOwnStatistics(Convolutions):
    def __init__(self):
        super().__init__(ByHand)


class Contrastive(Convolutions):
    def loss(self, inputs, labels):
        return Contrast().batch_loss(Contrast()(self, (inputs, labels)))


class Contrast:
    def __call__(self, model, batch):
        return {"one": model(batch[0]), "other": model(batch[0].flip(1))}

    def batch_loss(self, outputs):
        scores = outputs["one"] @ outputs["other"].T
        targets = torch.arange(len(scores), device=scores.device)
        return {"loss": functional.cross_entropy(scores, targets)}


class Noisy(Convolutions):
    """It draws before and after a norm layer, and uses one weight on both sides of it."""

    def forward(self, inputs):
        inputs = functional.dropout(inputs, 0.2, self.training)
        early = self.head(inputs[:, :5])
        return early + self.head(functional.dropout(self.features(inputs), 0.2, self.training))


class Branching(Convolutions):
    def forward(self, inputs):
        return super().forward(inputs) if inputs[0, 0] < 0 else self.head(inputs[:, :5])


class SometimesDetached(Convolutions):
    def forward(self, inputs):
        features = self.features(inputs)
        return self.head(features if inputs[0, 0] < 0 else features.detach())


class Stashing(Convolutions):
    def loss(self, inputs, labels):
        self.labels = labels
        return {"loss": functional.cross_entropy(self(inputs), self.labels)}


class Crashing(Convolutions):
    def forward(self, inputs):
        logits = super().forward(inputs)
        if len(inputs) == 3:
            raise ValueError("the last micro-batch fails")
        return logits


def model(kind):
    return globals()[kind]()


def task(kind):
    return Contrast() if kind == "Contrastive" else lambda model, batch: model.loss(*batch)
