# @package _global_
# Nothing random and nothing that mixes samples, so that a full-batch loop is the reference.
defaults:
  - override /model: net
  - override /data: points
  - override /task: fit
  - override /optimizer: sgd

data:
  sampler: {_target_: lab.rotated, _partial_: true}
parameter_groups: {_target_: lab.matrices_decay, _partial_: true}
optimizer: {lr: 0.05, weight_decay: 0.01}
scheduler: {warmup_steps: 2}
dataloader: {batch_size: 11}
train: {epochs: 3, log_every: 1, clip_norm: 1.5}
