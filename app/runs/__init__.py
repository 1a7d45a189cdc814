"""A run's folder and all that is written to it. Reading one needs no torch."""
