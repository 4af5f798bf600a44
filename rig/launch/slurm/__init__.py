"""Slurm's commands, and the GPUs that Slurm allocated to the current job."""
