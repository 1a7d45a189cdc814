name: fsdp # every rank holds a shard of the weights, gradients and optimizer state
force: false # keep Fabric when there is only one rank
blocks: null # class names of the modules gathered one at a time; null takes the items of containers
