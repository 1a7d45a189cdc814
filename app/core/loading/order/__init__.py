"""The orders in which an epoch can visit the samples."""
