"""The code, data and environment that a run was made from, and changes to them."""
