"""Correct models, optimizers and schedulers that a guess from a name or a type would get wrong."""

import torch
from recipes import WIDTH, net
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler


class Permuted(nn.Module):
    """Its frozen permutation is large enough for a file of its own."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 300), nn.Linear(300, 3)
        self.permutation = nn.Parameter(torch.eye(300), requires_grad=False)

    def forward(self, inputs):
        return self.down(self.up(inputs) @ self.permutation)


class Reshuffling:
    def __call__(self, model, batch):
        return {"loss": functional.cross_entropy(model(batch[0]), batch[1])}

    def after_step(self, model, progress):
        if progress.step == 2:
            model.permutation.copy_(torch.eye(300)[torch.randperm(300)])


class Strongest(nn.Module):
    sparse = True

    def forward(self, inputs):
        return inputs * (inputs >= inputs.median(1, True).values) if self.sparse else inputs


class OwnTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, inputs):
        return inputs + functional.embedding(inputs.argmax(1), self.table, sparse=True)


def sparse_in_other_ways():
    return nn.Sequential(OwnTable(), Strongest(), net())


class MixedBlock(nn.Module):
    """It has bf16 weights and an fp32 gain in one module, and an fp32 norm layer."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.up, self.down = (nn.Parameter(torch.randn(WIDTH, 40).bfloat16() / 9) for _ in "ab")

    def forward(self, inputs):
        hidden = (self.norm(inputs).bfloat16() @ self.up).tanh()
        return inputs + self.gain * (hidden @ self.down.T).float()


def mixed_types():
    return nn.Sequential(MixedBlock(), MixedBlock(), nn.Linear(WIDTH, 3))


def with_norm():
    return nn.Sequential(nn.Linear(WIDTH, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))


def in_float16():
    return with_norm().half()


def rounded_to_float16():
    return in_float16().float()


def with_saliency(model, batch):
    """In validation it turns gradients on, leaves them on, and calls both kinds of backward."""
    if model.training:
        return {"loss": functional.cross_entropy(model(batch[0]), batch[1])}
    torch.set_grad_enabled(True)
    inputs = batch[0].clone().requires_grad_()
    (saliency,) = torch.autograd.grad(model(inputs).sum(), inputs)
    model(inputs).square().sum().backward()
    loss = functional.cross_entropy(model(inputs), batch[1]).detach()
    return {"loss": loss, "saliency": saliency.abs().mean()}


class Perceptron(nn.Module):
    """Under FSDP, its head stays with the root."""

    def __init__(self):
        super().__init__()
        self.body, self.head = net(4), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))


class Patient(lr_scheduler.ReduceLROnPlateau):
    pass


def patient(opt):
    return Patient(opt, patience=0)


class PlateauThenDecay:
    def __call__(self, step, total_steps):
        return 1 if step < 3 else 0.5
