"""The order of steps at each level, and nothing else."""
