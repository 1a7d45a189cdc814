"""Adapters that let samerun train Lightning's modules as ordinary tasks and data."""
