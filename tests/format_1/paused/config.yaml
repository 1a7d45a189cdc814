mode: train
name: paused
resume: null
code: current
init: null
init_skip: []
seed: 0
exact: true
objective: val/loss
goal: null
imports: []
accelerator: auto
devices: auto
nodes: 1
threads: null
channels_last: false
compile: false
strategy:
  name: fsdp
  force: false
  blocks: null
  recompute: false
  replicas: 1
  low_precision: false
precision:
  name: 32-true
cudnn:
  name: fast
dataloader:
  batch_size: 8
  micro_batch_size: null
  eval_batch_size: null
  drop_last: false
  shuffle: samples
  streams: 8
  shuffle_window: 4
  num_workers: 0
  pin_memory: true
  prefetch_factor: 2
  persistent_workers: true
  cache: false
  cache_gigabytes: null
train:
  epochs: 2
  max_steps: null
  clip_norm: null
  patience: null
  ema: null
  validate_every: 2
  checkpoint_every: null
  keep_every: null
  stop_at: 4
  stall_seconds: 1800.0
  log_every: 1
  max_bad_steps: 0
  updates: null
  scheduler_interval: step
debug:
  eval_batches: null
  overfit: false
  anomaly: false
tune:
  seconds: 60.0
profile:
  steps: 3
replay:
  step: null
paths:
  data: data
task:
  _target_: taught.Teaching
data:
  train:
    _target_: taught.points
    size: 24
    seed: 0
  val:
    _target_: taught.points
    size: 10
    seed: 1
model:
  _target_: taught.Taught
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.003
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
optimizers:
  first:
    parameters:
    - student.0.*
    optimizer:
      _target_: torch.optim.SGD
      _partial_: true
      lr: 0.1
      momentum: 0.9
  rest:
    parameters:
    - '*'
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
      lr: 0.05
      eps: 0.01
parameter_groups: null
scheduler:
  _target_: torch.optim.lr_scheduler.StepLR
  _partial_: true
  step_size: 3
  gamma: 0.5
callbacks: {}
