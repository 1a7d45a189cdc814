"""Where a model runs: on one device, under DDP or under FSDP, behind one interface."""
