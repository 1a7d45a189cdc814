# @package _global_
defaults:
  - override /data: image_folder
  - override /model: resnet18
  - override /dataloader: files

objective: val/accuracy # picks best.pt
goal: max # higher is better
task:
  label_smoothing: 0.1 # the share of each target that is spread over all classes
optimizer:
  lr: 0.002 # the peak rate
  weight_decay: 0.05 # on matrices only
parameter_groups:
  _target_: app.parameter_groups.decay_matrices_only # leaves biases and batch norm alone
  _partial_: true # called with the model
scheduler:
  warmup_steps: 20 # steps of linear rise to the peak
train:
  epochs: 30 # passes over the images
