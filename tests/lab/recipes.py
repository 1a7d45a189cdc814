"""Small recipes, each with the loop that a researcher would write for it by hand."""

import collections
import copy
import math
import os
import resource

import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

WIDTH, STEPS = 6, 6


def points(size=24, seed=0):
    inputs = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def batches():
    """Those of experiment=parts."""
    data = points()
    return [data[each] for epoch in (0, 1) for each in torch.arange(24).roll(3 * epoch).split(8)]


def net(outputs=3):
    return nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, outputs))


def tied():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model[1].weight = model[0].weight
    return model


def classify(model, batch):
    return {"loss": functional.cross_entropy(model(batch[0]), batch[1])}


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def descend(optimizer, loss, clipped=None):
    optimizer.zero_grad()
    loss.backward()
    if clipped is not None:
        nn.utils.clip_grad_norm_(clipped, 0.3)
    optimizer.step()


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = net()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("steps", torch.zeros(()))


class Teaching:
    """A momentum teacher, a ramp, late unfreezing, normalised rows and a counter."""

    def __init__(self):
        self.count = 0

    def __call__(self, model, batch, progress):
        inputs, labels = batch
        logits, ramp = model.student(inputs), progress.step / progress.total_steps + progress.epoch
        agreement = functional.mse_loss(logits, model.teacher(inputs))
        return {"loss": functional.cross_entropy(logits, labels) + ramp * agreement}

    def before_step(self, model, progress):
        self.count += 1
        model.student[0].requires_grad_(progress.step >= 2)
        model.student[2].weight.copy_(functional.normalize(model.student[2].weight, dim=0))

    def after_step(self, model, progress):
        model.steps += 1
        for mean, now in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            mean.data = mean.data + (now.data - mean.data) / (1 + self.count)


def teacher_by_hand():
    model, task = Taught(), Teaching()
    optimizer = sgd(model.student.parameters())
    for step, (inputs, labels) in enumerate(batches()):
        with torch.no_grad():
            model.student[0].requires_grad_(step >= 2)
            model.student[2].weight /= model.student[2].weight.norm(dim=0)
        logits = model.student(inputs)
        agreement = (logits - model.teacher(inputs)).square().mean()
        ramp = step / STEPS + step // 3
        descend(optimizer, functional.cross_entropy(logits, labels) + ramp * agreement)
        task.count += 1
        with torch.no_grad():
            task.after_step(model, None)
    return model


class Noisy(Teaching):
    """Its draws cannot be repeated by hand, but must be the same on every layout."""

    def after_step(self, model, progress):
        for parameter in model.student.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))


class Rivals(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = net(WIDTH), net(1)


def compete(model, batch, progress):
    real = batch[0]
    fake = model.generator(real.mul_(2).flip(1))  # in place, which the next update must not see
    if progress.update == "generator":
        return {"loss": functional.softplus(-model.critic(fake)).mean()}
    on_real, on_fake = model.critic(real), model.critic(fake)
    return {"loss": (functional.softplus(-on_real) + functional.softplus(on_fake)).mean()}


def gan_by_hand():
    model = Rivals()
    critic = torch.optim.Adam(model.critic.parameters(), 0.05, eps=0.01)
    generator = sgd(model.generator.parameters())
    schedule = lr_scheduler.StepLR(generator, step_size=1, gamma=0.5)
    for step, (real, _) in enumerate(batches()):
        real = 2 * real
        on_real, on_fake = model.critic(real), model.critic(model.generator(real.flip(1)).detach())
        loss = (functional.softplus(-on_real) + functional.softplus(on_fake)).mean()
        descend(critic, loss, model.critic.parameters())
        if step % 2 == 0:
            loss = functional.softplus(-model.critic(model.generator(real.flip(1)))).mean()
            descend(generator, loss, model.generator.parameters())
        if step % 3 == 2:
            schedule.step()
    return model


def biases(model):
    return [{"params": [p for p in model.parameters() if p.ndim == 1], "lr": 0.02}]


def pair_by_hand():
    model = net()
    first = sgd([model[0].weight, model[0].bias])
    second = torch.optim.Adam([model[2].bias], 0.02, eps=0.01)
    third = torch.optim.AdamW([model[2].weight], 0.05, eps=0.01)
    optimizers = [first, second, third]
    schedules = [lr_scheduler.OneCycleLR(each, 0.1, total_steps=STEPS) for each in optimizers]
    for step, batch in enumerate(batches()):
        model.zero_grad()
        classify(model, batch)["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            if optimizer is not third or step % 3 == 0:
                optimizer.step()
            schedule.step()
    return model


def lbfgs_by_hand():
    model = net()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.2, max_iter=2, history_size=3)
    for batch in batches():

        def closure(batch=batch):
            model.zero_grad()
            loss = classify(model, batch)["loss"]
            loss.backward()
            return loss

        optimizer.step(closure)
    return model


class SAM(torch.optim.Optimizer):
    """As its common implementations, it hides behind a default that it needs a closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM requires a closure"
        (group,) = self.param_groups
        shifts = [0.5 * parameter.grad for parameter in group["params"]]
        torch._foreach_add_(group["params"], shifts)
        torch.enable_grad()(closure)()
        for parameter, shift in zip(group["params"], shifts, strict=True):
            parameter -= shift + group["lr"] * parameter.grad


def sam_by_hand():
    model = net()
    optimizer = SAM(model.parameters())
    for batch in batches():

        def closure(batch=batch):
            model.zero_grad()
            classify(model, batch)["loss"].backward()

        closure()
        optimizer.step(closure)
    return model


class Contrast(nn.Module):
    """With parameters of its own, of which FSDP shards some, and a queue of negatives."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.projector = nn.Sequential(nn.Linear(3, 3))
        nn.init.eye_(self.projector[0].weight)
        nn.init.zeros_(self.projector[0].bias)
        self.register_buffer("queue", torch.eye(3).repeat(4, 1))

    def forward(self, model, batch):
        inputs, labels = batch
        views = {"first": model(inputs), "second": model(inputs.flip(1)), "label": labels}
        return {"outputs": views, "size": inputs.abs().mean()}

    def batch_loss(self, outputs):
        first = functional.normalize(self.projector(outputs["first"]).float())
        second = functional.normalize(outputs["second"].float())
        logits = first @ torch.cat([second, self.queue]).T / self.temperature
        loss = functional.cross_entropy(logits, torch.arange(len(first), device=first.device))
        if self.training:
            self.queue = torch.cat([second.detach(), self.queue])[:12]
        return {"loss": loss + self.temperature.square(), "rows": len(first)}


def contrast_by_hand():
    model, task = net(), Contrast()
    optimizer = sgd([*model.parameters(), *task.parameters()], lr=0.03)
    for batch in batches():
        descend(optimizer, task.batch_loss(task(model, batch)["outputs"])["loss"])
    return model


def by_budget(dataset, epoch, generator):
    """Four batches in the first epoch, and two in the second."""
    order = torch.arange(24).roll(epoch)
    return [batch.tolist() for batch in order.split([[5, 1, 11, 7], [15, 9]][epoch % 2])]


def sampled_by_hand():
    model, data = net(), points()
    optimizer = sgd(model.parameters())
    for step, indices in enumerate([*by_budget(data, 0, None), *by_budget(data, 1, None)]):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 + math.cos(math.pi * step / STEPS)) / 2
        descend(optimizer, classify(model, data[indices])["loss"])
    return model


def sequential_by_hand():
    model = net()
    optimizer = sgd(model.parameters())
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, T_max=STEPS),
    ]
    schedule = lr_scheduler.SequentialLR(optimizer, parts, milestones=[2])
    for batch in batches():
        descend(optimizer, classify(model, batch)["loss"])
        schedule.step()
    return model


def plateau_by_hand():
    model, val = net(), points(10, seed=1)[:]
    optimizer = sgd(model.parameters())
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5)
    for batch in batches():
        descend(optimizer, classify(model, batch)["loss"])
        schedule.step(classify(model, val)["loss"].item())
    assert optimizer.param_groups[0]["lr"] == 0.025
    return model


class Compiles:
    """A callback that logs how many graphs torch has compiled."""

    def on_step(self, run):
        run.log({"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]})


class Counted(Contrast):
    def forward(self, model, batch):
        self.calls = getattr(self, "calls", 0) + self.training
        return super().forward(model, batch) | {"calls": self.calls}


class PlainQueue:
    """Its negatives and its count of calls are in plain attributes."""

    def __init__(self):
        self.queue, self.calls = torch.eye(3), 0

    def __call__(self, model, batch):
        return {"rows": model(batch[0]), "label": batch[1]}

    def batch_loss(self, outputs, progress):
        loss = functional.cross_entropy(outputs["rows"] + self.queue.mean(0), outputs["label"])
        self.queue, self.calls = outputs["rows"].detach(), self.calls + 1
        return {"loss": loss, "calls": self.calls, "steps": progress.step}

    def score_split(self, outputs):
        return {"in_order": torch.equal(outputs["label"], points(10, seed=1).tensors[1])}


class Misshapen(Contrast):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.generator = fault, torch.Generator()

    def forward(self, model, batch):
        returned = super().forward(model, batch)
        views = returned["outputs"]
        if self.fault == "rows":
            views["first"] = torch.cat([views["first"], views["second"]])
        elif self.fault == "shapes":
            views["square"] = torch.eye(len(batch[0]))
        elif self.fault == "draws":
            views["first"] = views["first"] + torch.randn(1, generator=self.generator)
        return returned | ({"loss": views["first"].sum()} if self.fault == "loss" else {})


class Helpers:
    """Methods that only happen to have the names of hooks."""

    def __call__(self, model, batch, progress=None):
        assert progress is None
        return {"loss": self.batch_loss(model(batch[0]), batch[1])}

    def batch_loss(self, logits, labels):
        return functional.cross_entropy(logits, labels)

    def before_step(self, optimizer, closure):
        raise AssertionError


class Watching:
    """It reports what it is told, and keeps a history that no checkpoint can hold."""

    def __init__(self):
        self.before, self.after, self.history = -1, -1, collections.deque()

    def __call__(self, model, batch, progress):
        told = {"step": progress.step, "total": progress.total_steps, "epoch": progress.epoch}
        told |= {"named": progress.update is not None, "before": self.before, "after": self.after}
        return classify(model, batch) | {f"told_{name}": value for name, value in told.items()}

    def before_step(self, model, progress):
        assert not torch.is_grad_enabled()
        self.before += 1
        self.history.append(progress.step)

    def after_step(self, model, progress):
        self.after = progress.step


class Flaky(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(*points().tensors)

    def __getitem__(self, index):
        assert str(index) != os.environ.get("BAD_SAMPLE")
        return super().__getitem__(index)


def overflowing(model, batch):
    """At the first loss scales, only the last layer's gradient overflows fp16."""
    return {"loss": classify(model, batch)["loss"] + 40 * model[2](torch.ones(1, 5)).sum().tanh()}


def no_batch(dataset, epoch, generator):
    return [[0, 1], [] if epoch else [2]]


class Corpus:
    def __init__(self):
        self.train, self.val_ood, self.val_indices = points(), points(5, seed=3), [1, 2]
        self.val = {"near": points(10, seed=1), "far": points(7, seed=2)}
        self.test = {"only": points(9, seed=4)}
        self.batch_sampler = torch.utils.data.BatchSampler(range(24), 4, drop_last=False)


def unlabelled():
    return points(29, seed=5).tensors[0]


class Endless:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def get_batch(self, indices, seeds):
        return torch.randn(len(indices), WIDTH)


class Predicting:
    def __init__(self, fault=None):
        self.fault, self.calls = fault, 0

    def __call__(self, model, batch):
        return classify(model, batch)

    def predict(self, model, batch):
        inputs = batch if isinstance(batch, torch.Tensor) else batch[0]
        columns = {"logits": model(inputs), "text": [f"{row[0]:.3f}" for row in inputs]}
        self.calls += 1
        if self.fault == "wide":
            with open("peaks.jsonl", "a") as file:  # noqa: PTH123
                print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=file)
            return {"noise": torch.randn(len(inputs), 1024)}
        if self.fault == "types" and self.calls > 1:
            return columns | {"text": inputs}
        return columns | ({"text": ["one"]} if self.fault == "rows" else {})


class Tempering(nn.Module):
    """Its scores follow a parameter of its own, and an attribute that a hook moves."""

    def __init__(self):
        super().__init__()
        self.temperature, self.shift = nn.Parameter(torch.ones(1)), 0

    def forward(self, model, batch):
        loss = functional.cross_entropy(model(batch[0]) * self.temperature, batch[1])
        return {"loss": loss, "shift": self.shift}

    def after_step(self, model, progress):
        self.shift += progress.step > 3
