# @package _global_
model:
  _target_: app.models.resnet.ResNet18 # for RGB images
  outputs: from_data # classes
  width: 64 # channels of the first stage

channels_last: true # its convolutions are faster in this order
