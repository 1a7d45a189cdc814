# @package _global_
# Four steps of an architecture of corpus.py, which `model.name` chooses.
defaults:
  - override /model: null
  - override /data: null
  - override /task: null
  - override /optimizer: null
  - override /scheduler: constant

model: {_target_: corpus.model, name: gpt2}
data: {_target_: corpus.Data, name: "${model.name}"}
task: {_target_: corpus.task, _partial_: true, name: "${model.name}", seeds_itself: false}
optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.05, momentum: 0.9}
dataloader: {batch_size: 8, shuffle: none}
train: {epochs: 2}
