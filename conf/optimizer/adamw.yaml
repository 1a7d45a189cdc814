_target_: torch.optim.AdamW # fused unless `fused` or `foreach` is given
_partial_: true # called with the trainable parameters
lr: 0.003 # the peak rate
betas: [0.9, 0.999] # decay of the two moments
weight_decay: 0.01 # decoupled from the gradient
