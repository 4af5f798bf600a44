#!/bin/bash
# One DDP run on two nodes, with a task for each rank. Every node must see the folder that it is submitted from.
#
#   sbatch slurm/multi_node.sbatch +scenario=dlrm_ddp [KEY=VALUE ...]
#   python -m rig report outputs/job-JOB_ID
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

srun python -m rig "out=outputs/job-$SLURM_JOB_ID" "$@"
