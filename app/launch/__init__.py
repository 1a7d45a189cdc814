"""Starting a job's ranks on their devices, and stopping them on a signal or for SLURM."""
