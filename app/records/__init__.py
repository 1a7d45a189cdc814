"""The run folder, written and read. Reading needs no torch."""
