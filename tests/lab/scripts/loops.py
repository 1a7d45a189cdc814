"""The shapes that people's loops have. An epoch has batches of 8, 8 and 5 samples."""

import argparse
import copy
import itertools
import json
import math
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler


class Points(torch.utils.data.Dataset):
    def __init__(self, size, noise):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.noise, self.scale = noise, 1.0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        noise = self.noise * (torch.randn(4) + np.random.rand())
        return self.scale * inputs + noise, inputs[:2].sin() + inputs[2:]


class Script:
    """Each public method is a script. With `noise`, it shuffles, augments and has dropout."""

    def __init__(self, session, noise=0.0, lr=0.05, epochs=3):
        self.session, self.noise, self.lr, self.epochs = session, noise, lr, epochs
        self.data = Points(21, noise)
        self.loader = DataLoader(self.data, 8, shuffle=bool(noise))
        self.val_loader = DataLoader(Points(11, 0), 4)
        layers = [nn.Linear(4, 7), nn.Tanh(), nn.Dropout(noise), nn.Linear(7, 2)]
        self.model = session.setup(nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr, momentum=0.9)
        session.track(optimizer=self.optimizer)

    def _loss(self, batch):
        return mse_loss(self.model(batch[0]), batch[1])

    def _update(self, step):
        _make_trouble(step.number)
        self.optimizer.zero_grad()
        for batch in step:
            step.backward(self._loss(batch))
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.7)
        self.optimizer.step()

    def _epoch(self, loader=None):
        for step in self.session.steps(loader or self.loader):
            self._update(step)

    def _val_loss(self):
        return self.session.evaluate(self.val_loader, lambda b: {"loss": self._loss(b)})["loss"]

    def scheduler_at_the_end(self):
        scheduler = lr_scheduler.ReduceLROnPlateau(self.optimizer, "min", 0.5, 0, threshold=0.5)
        self.session.track(scheduler=scheduler)
        for _ in self.session.epochs(self.epochs):
            self._epoch()
            scheduler.step(self._val_loss())

    def scheduler_at_the_top(self):
        scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.6)
        self.session.track(scheduler=scheduler)
        for epoch in self.session.epochs(3):
            if epoch:
                scheduler.step()
            self.data.scale = 1 + epoch / 2 + self.noise * torch.rand(()).item()
            self._epoch()

    def without_epochs(self):
        def endless():
            for _ in itertools.count():
                rows = torch.randint(21, (6,)) if self.noise else range(6)
                yield torch.utils.data.default_collate([self.data[row] for row in rows])

        for step in self.session.steps(endless()):
            self.optimizer.param_groups[0]["lr"] = self.lr * math.cos(step.number / 9)
            self._update(step)
            if step.number % 3 == 0:
                self._val_loss()
            if step.number == 7:
                break

    def with_breaks(self):
        state = {"losses": []}
        self.session.track(state=state)
        for _ in self.session.epochs(100):
            for step in self.session.steps(self.loader):
                self._update(step)
                state["losses"].append(step.mean_loss())
                if step.index == 1:
                    break
            if len(state["losses"]) > 5:
                break

    def two_phases(self):
        self.model[0].requires_grad_(False)
        for _ in self.session.epochs(1):
            self._epoch()
        before = self._val_loss()
        self.model[0].requires_grad_(True)
        self.optimizer = torch.optim.Adam(self.model.parameters(), round(before, 2) / 100)
        self.session.track(optimizer=self.optimizer)
        for _ in self.session.epochs(2):
            self._epoch()

    def anchored_after_a_break(self):
        for epoch in self.session.epochs(9):
            self._epoch()
            if epoch == 1:
                break
        anchors = [each.detach().clone() for each in self.model.parameters()]
        for _ in self.session.epochs(1):
            for step in self.session.steps(self.loader):
                self._update(step)
                for parameter, anchor in zip(self.model.parameters(), anchors, strict=True):
                    parameter.detach().lerp_(anchor, 0.25)

    def tracked_values_that_change(self):
        state, order = {"scale": 1.0}, list(range(21))
        self.session.track(state=state, order=order)
        for _ in self.session.epochs(3):
            self.data.scale = state["scale"]
            for step in self.session.steps(DataLoader(self.data, 8, sampler=_Copying(order))):
                self._update(step)
                state["scale"] *= 0.9
                order.append(order.pop(0))

    def late_unfreezing(self):
        self.model[0].requires_grad_(False)
        for epoch in self.session.epochs(3, start=1):
            if epoch == 2:
                self.model[0].requires_grad_(True)
            self._epoch()

    def accumulating_by_hand(self):
        for _ in range(2):
            for step in self.session.steps(self.loader):
                for batch in step:
                    step.backward(self._loss(batch) / 2)
                if step.number % 2 == 0:
                    self.optimizer.step()
                    self.optimizer.zero_grad()

    def two_loaders(self):
        other = DataLoader(Points(9, self.noise), 5)
        for _ in self.session.epochs(2):
            self._epoch()
            self._val_loss()
            self._epoch(other)

    def hard_examples(self):
        chosen = list(range(16))
        self.session.track(chosen=chosen)
        for _ in self.session.epochs(3):
            self._epoch(DataLoader(self.data, 8, sampler=chosen))
            errors = self.session.predict(
                self.loader, lambda batch: (self.model(batch[0]) - batch[1]).square().sum(1)
            )
            chosen[:] = errors.topk(13).indices.tolist()

    def mean_teacher(self):
        teacher = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Identity(), nn.Linear(7, 2))
        self.session.setup(teacher.requires_grad_(False), name="teacher")
        for _ in self.session.epochs(2):
            for step in self.session.steps(self.loader):
                self.optimizer.zero_grad()
                for inputs, targets in step:
                    step.backward(mse_loss(self.model(inputs), targets + teacher(inputs)))
                self.optimizer.step()
                for mean, now in zip(teacher.parameters(), self.model.parameters(), strict=True):
                    mean.lerp_(now.detach(), 0.25)

    def best_weights_restored(self):
        best = {"loss": math.inf}
        self.session.track(best=best)
        for epoch in self.session.epochs(3):
            self._epoch()
            if (loss := self._val_loss() + epoch // 2) < best["loss"]:
                best.update(loss=loss, weights=copy.deepcopy(self.model.state_dict()))
        self.model.load_state_dict(best["weights"])

    def weighted_and_carried(self):
        for _ in self.session.epochs(2):
            for step in self.session.steps(self.loader):
                self.optimizer.zero_grad()
                for inputs, targets in step:
                    before = step.carried("outputs")
                    outputs = self.model(inputs) + (0 if before is None else before / 2)
                    step.carry(outputs=outputs)
                    is_observed = targets > -0.5
                    loss = (outputs - targets)[is_observed].square().mean()
                    step.backward(loss, weight=is_observed.sum())
                self.optimizer.step()

    def two_passes(self):
        """Sharpness-aware minimization, which takes the gradient a little uphill."""
        for _ in self.session.epochs(2):
            for step in self.session.steps(self.loader):
                self.optimizer.zero_grad()
                for batch in step:
                    step.backward(self._loss(batch))
                moves = {each: each.grad / 8 for each in self.model.parameters()}
                _move(moves, 1)
                self.optimizer.zero_grad()
                for batch in step:
                    step.backward(self._loss(batch))
                _move(moves, -1)
                self.optimizer.step()

    def distributed_sampler(self):
        rank, ranks = 0, 1
        if torch.distributed.is_initialized():
            rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        sampler = DistributedSampler(self.data, ranks, rank)
        for epoch in self.session.epochs(2):
            sampler.set_epoch(epoch)
            self._epoch(DataLoader(self.data, 8, sampler=sampler))


SHAPES = [name for name in vars(Script) if not name.startswith("_")]


class _Copying:
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(list(self.order))


@torch.no_grad()
def _move(moves, sign):
    for parameter, move in moves.items():
        parameter += sign * move


def _make_trouble(step):
    """Send the signal of SIGNAL_AT=NAME:STEP, or wait in step 4 as the task `troubled` does."""
    name, _, at = os.environ.get("SIGNAL_AT", "").partition(":")
    if at == str(step):
        os.kill(os.getpid(), getattr(signal, name))
    if step == 4 and Path("hold").exists():
        with Path("ranks.jsonl").open("a") as notes:
            notes.write(json.dumps({"pid": os.getpid()}) + "\n")
        while Path("hold").exists():
            time.sleep(0.02)


if __name__ == "__main__":
    import samerun

    parser = argparse.ArgumentParser()
    parser.add_argument("--shape", default=SHAPES[0])
    parser.add_argument("--noisy", action="store_true")
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    script = Script(samerun.Session(), 0.2 * args.noisy, args.lr, args.epochs)
    getattr(script, args.shape)()
