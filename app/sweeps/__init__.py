"""Plan the jobs of a sweep, give each a folder, and run them on this machine or on SLURM."""
