# @package _global_
# Two epochs in batches of 11, 11 and 2, as in tests/training/test_batch_norm.py.
defaults:
  - override /model: null
  - override /data: null
  - override /task: null
  - override /optimizer: null
  - override /scheduler: constant

batch_norm: global
model: {_target_: norms.model, kind: Convolutions}
data:
  train: {_target_: parts.points}
task: {_target_: norms.task, kind: "${model.kind}"}
optimizer: {_target_: parts.sgd, _partial_: true, lr: 0.02}
dataloader: {batch_size: 11, shuffle: none}
train: {epochs: 2, log_every: 1}
