mode: train
name: stopped
resume: null
seed: 0
exact: false
objective: val/loss
goal: null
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
precision:
  name: 32-true
cudnn:
  name: fast
dataloader:
  batch_size: 64
  micro_batch_size: null
  eval_batch_size: null
  drop_last: false
  num_workers: 0
  pin_memory: true
  prefetch_factor: 2
  persistent_workers: true
train:
  epochs: 20
  max_steps: 8
  clip_norm: null
  patience: null
  validate_every: 2
  checkpoint_every: null
  log_every: 1
debug:
  eval_batches: null
  overfit: false
  anomaly: false
paths:
  data: data
task:
  _target_: app.tasks.classification.Classification
  label_smoothing: 0.0
data:
  _target_: app.data.digits.Digits
  on_device: true
model:
  _target_: app.models.mlp.MLP
  input_shape: from_data
  outputs: from_data
  hidden:
  - 4
  dropout: 0.0
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.003
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
parameter_groups: null
scheduler:
  _target_: app.schedules.Cosine
  warmup_steps: 0
  floor: 0.0
