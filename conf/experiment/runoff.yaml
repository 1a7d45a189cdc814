# @package _global_
defaults:
  - override /data: camels
  - override /model: lstm
  - override /task: streamflow

objective: val/nse_mean # over the basins
goal: max # 1 is a perfect simulation
dataloader:
  batch_size: 128 # windows in one optimizer step
optimizer:
  lr: 0.01 # the peak rate
  weight_decay: 0.01 # decoupled from the gradient
scheduler:
  warmup_steps: 100 # about an epoch of four basins
train:
  epochs: 15 # passes over the observed days
  clip_norm: 1.0 # floods make large gradients
