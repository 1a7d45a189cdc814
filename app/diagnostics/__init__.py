"""Runs steps again to examine them, for mode=verify and mode=replay."""
