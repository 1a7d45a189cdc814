# @package _global_
# The settings of nanoGPT's recipe for a GPU. It overfits, so its result is that of best.pt.
defaults:
  - shakespeare

data:
  context: 256 # characters in a window
model:
  layers: 6 # blocks of attention and an MLP
  heads: 6 # of attention
  width: 384 # of the stream between blocks
  dropout: 0.2 # a million characters are few for this model
dataloader:
  batch_size: 64 # windows in one optimizer step
train:
  max_steps: 5000 # 82 million characters
  validate_every: 250 # on the whole split
