"""Job scripts for a Slurm cluster."""
