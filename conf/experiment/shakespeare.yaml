# @package _global_
# The settings of nanoGPT's recipe for a CPU.
defaults:
  - override /data: characters
  - override /model: gpt
  - override /task: next_token
  - override /callbacks: sample

dataloader:
  batch_size: 12 # windows in one optimizer step
  drop_last: true # every step has the same number of tokens
optimizer:
  lr: 0.001 # the peak rate
  betas: [0.9, 0.99] # few tokens a step make the second moment noisy
  weight_decay: 0.1 # on matrices only
parameter_groups:
  _target_: app.parameter_groups.decay_matrices_only # leaves the norms' gains alone
  _partial_: true # called with the model
scheduler:
  warmup_steps: 100 # steps of linear rise to the peak
  floor: 0.1 # ends at 1e-4
train:
  max_steps: 2000 # 1.5 million characters
  clip_norm: 1.0 # the largest norm of the whole gradient
  validate_every: 500 # on the whole split
