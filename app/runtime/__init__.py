"""Where a run executes: devices, ranks, numerics, seeds and signals."""
