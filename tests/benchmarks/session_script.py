"""The peers' plain loop, changed for a `Session` as docs/guide/own-loop.md shows."""

import argparse
import sys
from pathlib import Path

import torch
from hydra.utils import get_object
from torch.utils.data import DataLoader

import samerun
from tests.benchmarks.turns import Clock
from tests.benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser()
for flag in ("--address", "--workload", "--root", "--dataset"):
    parser.add_argument(flag)
args = parser.parse_args()

session = samerun.Session()
work, clock = WORKLOADS[args.workload], Clock(args.address)
dataset = (get_object(args.dataset) if args.dataset else work.per_sample)(Path(args.root))
loader = DataLoader(dataset, work.batch, shuffle=True, drop_last=True)
model = session.setup(work.model())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
session.track(optimizer=optimizer)
for _ in session.epochs(sys.maxsize):
    for step in session.steps(loader):
        clock.tick()
        for batch in step:
            step.backward(work.loss_of(model, batch))
        if work.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), work.clip)
        optimizer.step()
        optimizer.zero_grad()
