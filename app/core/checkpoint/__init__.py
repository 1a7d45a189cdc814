"""Saving and loading anything that has a `state_dict`, in the same way under every strategy."""
