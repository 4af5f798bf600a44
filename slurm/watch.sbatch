#!/bin/bash
# Your own script on two nodes, watched, with a task for each rank. Every node must see the folder that it is
# submitted from. The script finds torchrun's variables, RANK and MASTER_ADDR among them.
#
#   sbatch slurm/watch.sbatch [FLAGS OF rig watch] train.py [ARGS ...]
#   python -m rig report outputs/job-JOB_ID        # also while it runs
#
#SBATCH --job-name=rig
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=15
#SBATCH --output=rig-%j.log
#SBATCH --open-mode=append
set -eo pipefail

# module load cuda; source .venv/bin/activate

srun python -m rig watch --out "outputs/job-$SLURM_JOB_ID" "$@"
