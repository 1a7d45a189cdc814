name: fsdp # every rank holds a shard of the weights, gradients and optimizer state
force: false # keep Fabric when there is only one rank
replicas: 1 # groups of ranks that each hold a whole copy, sharded within the group
low_precision: false # gather the weights in the run's half precision
