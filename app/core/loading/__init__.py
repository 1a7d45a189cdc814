"""Loading each step's micro-batches, which depend only on the step's number and the seed."""
