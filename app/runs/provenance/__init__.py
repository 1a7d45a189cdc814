"""Records the code, data and environment that a run was made from, and detects changes to them."""
