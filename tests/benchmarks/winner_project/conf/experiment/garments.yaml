# @package _global_
defaults:
  - override /task: lightning
  - override /model: null
  - override /data: null

model: {_target_: garments.Classifier, lr: 0.001, decay: 0, width: 64}
data: {_target_: garments.Garments, root: data}
train: {epochs: 9}
