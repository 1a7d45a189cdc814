# @package _global_
defaults:
  - cnn

model:
  channels: [32, 64, 128] # a third block sees the whole garment
