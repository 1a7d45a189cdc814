"""Gives shuffling and `torch.randn` streams of their own, alike with a session and without."""

import functools

import torch
from torch.utils.data import RandomSampler

orders, noise = (torch.Generator().manual_seed(seed) for seed in (1, 2))
RandomSampler.__iter__ = lambda self: iter(torch.randperm(len(self), generator=orders).tolist())
torch.randn = functools.partial(torch.randn, generator=noise)
