# @package _global_
model:
  _target_: app.models.cnn.CNN # blocks of convolution, batch norm, ReLU and max-pool
  input_shape: from_data # channels, height, width
  outputs: from_data # classes, or values in one target
  channels: [32, 64] # the width of each block
  dropout: 0.0 # before the last layer

channels_last: true # its convolutions are faster in this order
