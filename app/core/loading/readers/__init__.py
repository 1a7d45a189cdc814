"""The ways to turn a micro-batch's indices and seeds into tensors."""
