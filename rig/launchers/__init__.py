"""Only `python -m rig.launchers.slurm`, which stored sbatch files call."""
