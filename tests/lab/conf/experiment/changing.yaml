# @package _global_
# Three epochs of the data in changing.py.
defaults:
  - override /model: null
  - override /data: null
  - override /task: null
  - override /optimizer: null
  - override /scheduler: constant

model: {_target_: changing.net}
data: {_target_: changing.plain}
task: {_target_: changing.fit, _partial_: true}
optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.01}
dataloader: {batch_size: 8}
train: {epochs: 3, log_every: 1}
