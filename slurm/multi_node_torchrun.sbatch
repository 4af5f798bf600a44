#!/bin/bash
# One DDP run on two nodes, with a torchrun on each. Every node must see the folder that it is submitted from.
#
#   sbatch slurm/multi_node_torchrun.sbatch +scenario=dlrm_ddp [KEY=VALUE ...]
#   python -m rig report outputs/job-JOB_ID
#
#SBATCH --job-name=rig
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --time=15
#SBATCH --output=rig-%j.log
#SBATCH --open-mode=append
set -eo pipefail

# module load cuda; source .venv/bin/activate

# This shell runs on the first node. Port 0 finds a free port there: on a fixed one, two jobs would meet.
port=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-2}" \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):$port" --rdzv-id "$SLURM_JOB_ID" \
    -m -- rig "out=outputs/job-$SLURM_JOB_ID" "$@"
