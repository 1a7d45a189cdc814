"""The gradient of a global batch, added up over its micro-batches and the ranks."""
