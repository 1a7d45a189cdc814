# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: cnn_deep

dataloader:
  batch_size: 128 # samples in one optimizer step
optimizer:
  lr: 0.004 # the peak rate
  weight_decay: 0.05 # decoupled from the gradient
scheduler:
  warmup_steps: 200 # about half an epoch
train:
  epochs: 10 # fits in ten minutes on two cores
