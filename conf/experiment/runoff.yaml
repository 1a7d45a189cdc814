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
  lr: 0.02 # the peak rate
  weight_decay: 0.05 # decoupled from the gradient
scheduler:
  warmup_steps: 100 # about an epoch of four basins
train:
  epochs: 12 # passes over the observed days
  ema: 0.99 # steadies the scores from one validation to the next
  clip_norm: 1.0 # floods make large gradients
