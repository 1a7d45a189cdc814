# @package _global_
defaults:
  - override /model: null
  - override /data: null
  - override /task: null
  - override /scheduler: null

model: {_target_: taught.Taught}
task: {_target_: taught.Teaching}
data:
  train: {_target_: taught.points, size: 24, seed: 0}
  val: {_target_: taught.points, size: 10, seed: 1}
optimizers:
  first:
    parameters: ["student.0.*"]
    optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.1, momentum: 0.9}
  rest:
    parameters: ["*"]
    optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.05, eps: 0.01}
scheduler: {_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 3, gamma: 0.5}
dataloader: {batch_size: 8}
train: {epochs: 2, log_every: 1, validate_every: 2, scheduler_interval: step}
