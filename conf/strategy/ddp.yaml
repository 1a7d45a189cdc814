name: ddp # every rank holds the whole model
force: false # keep Fabric when there is only one rank
