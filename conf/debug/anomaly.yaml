# @package _global_
# Slow, but names the operation whose backward pass first gives NaN.
train:
  log_every: 1 # show each step
debug:
  anomaly: true # torch.autograd's anomaly detection
