"""Sweeps: which jobs there are, where each belongs, and running them here or on SLURM."""
