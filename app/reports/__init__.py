"""Compare stored runs for the `report` and `diff` commands. Nothing here needs torch."""
