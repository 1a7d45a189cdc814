"""The micro-batches of each step, which follow from the step's number and the seed alone."""
