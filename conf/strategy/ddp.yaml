name: ddp # every rank holds the whole model
force: false # keep Fabric when there is only one rank
find_unused_parameters: true # false is a little faster if every pass uses every parameter
