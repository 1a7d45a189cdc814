# @package _global_
defaults:
  - override /model: net
  - override /task: fit
  - override /data: slow

dataloader: {batch_size: 8}
train: {max_steps: 8}
