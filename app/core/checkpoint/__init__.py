"""Saving and loading anything that has a `state_dict`, alike under every strategy."""
