"""Many runs: the edge hunt, sweeps and Slurm job arrays."""
