"""Runs steps again to examine them, for mode=verify, mode=replay and diff --explain."""
