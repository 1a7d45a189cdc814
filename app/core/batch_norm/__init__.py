"""Batch norm whose statistics cover the micro-batches of all ranks, for batch_norm=global."""
