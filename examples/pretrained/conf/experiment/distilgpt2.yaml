# @package _global_
defaults:
  - override /model: pretrained
  - override /data: paragraphs
  - override /task: tokens

dataloader: {batch_size: 8}
optimizer: {lr: 0.0001}
scheduler: {warmup_steps: 5}
train: {epochs: 1, clip_norm: 1.0, log_every: 5}
