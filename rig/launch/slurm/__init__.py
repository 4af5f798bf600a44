"""What a single run needs of Slurm: its commands, and the GPUs that it granted."""
