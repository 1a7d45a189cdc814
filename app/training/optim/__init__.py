"""The run's optimizers, their schedules, and what a checkpoint holds of them."""
