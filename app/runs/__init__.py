"""Writes and reads a run's folder. Reading one does not need torch."""
