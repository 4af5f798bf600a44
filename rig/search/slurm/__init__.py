"""`launcher=slurm`: submits job arrays and follows them. Results are read from files, since sacct may be absent."""
