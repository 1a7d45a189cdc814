_target_: torch.optim.SGD # fused unless `fused` or `foreach` is given
_partial_: true # called with the trainable parameters
lr: 0.05 # the peak rate
momentum: 0.9 # 0 is plain gradient descent
nesterov: false # look ahead along the momentum
weight_decay: 0.0 # added to the gradient
