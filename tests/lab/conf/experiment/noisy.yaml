# @package _global_
# Augmentation, dropout and batch norm: all that a layout or a resume could disturb.
defaults:
  - override /model: net
  - override /data: points
  - override /task: troubled

model: {dropout: 0.2, norm: true}
data:
  train: {size: 60, noise: 0.1}
optimizer: {lr: 0.01}
dataloader: {batch_size: 16}
train: {epochs: 4, log_every: 1, clip_norm: 1.0}
