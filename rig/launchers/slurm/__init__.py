"""`launcher=slurm`: job arrays, by sbatch and squeue alone. Files are the record, since sacct may be absent."""
