# @package _global_
# Give data.train a `_target_` of large.py.
defaults:
  - override /model: net
  - override /data: null
  - override /task: null

data:
  train: {_target_: large.Stream}
task: {_target_: large.noting, _partial_: true}
objective: train/loss
dataloader: {batch_size: 8}
train: {epochs: 3, log_every: 1}
