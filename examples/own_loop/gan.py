"""Train a generative adversarial network on digits."""

import argparse

import torch
from digits import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

import samerun

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=64)
args = parser.parse_args()

session = samerun.Session()
images = load_digits()[0].flatten(1)
loader = DataLoader(TensorDataset(images), args.batch_size, shuffle=True, drop_last=True)

generator = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 64), nn.Sigmoid())
critic = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 1))
session.setup(generator, name="generator")
session.setup(critic, name="critic")
generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.999))
session.track(generator=generator_optimizer, critic=critic_optimizer)


def fakes_like(real):
    return generator(torch.randn(len(real), 16, device=real.device))


for _ in session.epochs(args.epochs):
    for step in session.steps(loader):
        critic_optimizer.zero_grad()
        for (real,) in step:
            fake = fakes_like(real).detach()
            step.backward((softplus(-critic(real)) + softplus(critic(fake))).mean())
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        for (real,) in step:
            step.backward(softplus(-critic(fakes_like(real))).mean())
        generator_optimizer.step()
