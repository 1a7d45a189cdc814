"""Finding and ending a run that makes no progress, for `train.stall_seconds`."""
