"""`launcher=slurm`: job arrays, by sbatch, squeue and scontrol. Files are the record, since sacct may be absent."""
