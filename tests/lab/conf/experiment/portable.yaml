# @package _global_
defaults:
  - override /model: null
  - override /data: null
  - override /task: null

portable: true
objective: train/loss
model: {_target_: portable.model, kind: mlp}
data:
  train: {_target_: portable.Pictures}
task: {_target_: portable.task, _partial_: true}
callbacks:
  note: {_target_: portable.NoteProcess}
dataloader: {batch_size: 12, micro_batch_size: 4}
train: {max_steps: 24, clip_norm: 1.0}
