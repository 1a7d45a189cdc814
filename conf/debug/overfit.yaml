# @package _global_
# A model that cannot learn one batch by heart has a bug.
train:
  max_steps: 200 # ample for one batch
  validate_every: 50 # on that same batch
debug:
  overfit: true # train and validate on the first batch alone
