"""What stands behind `samerun.Session`, for a script that keeps its own training loop."""
