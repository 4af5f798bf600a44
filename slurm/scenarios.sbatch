#!/bin/bash
# A job array with one scenario a task. Edit the list, and keep --array in step with it.
#
#   sbatch slurm/scenarios.sbatch [KEY=VALUE ...]
#   python -m rig report outputs/scenarios-JOB_ID
#
#SBATCH --job-name=rig-scenarios
#SBATCH --array=0-2
#SBATCH --ntasks=1
#SBATCH --gres=gpu:2
#SBATCH --time=15
#SBATCH --output=rig-%A_%a.log
#SBATCH --open-mode=append
set -eo pipefail

# module load cuda; source .venv/bin/activate

scenarios=(dlrm_ddp gcn_ddp spmm_dp_attribute)
out=${OUT:-outputs/scenarios-$SLURM_ARRAY_JOB_ID}

# `rig report` takes an empty folder for a run without a result, so a task that never starts is not overlooked.
for scenario in "${scenarios[@]}"; do mkdir -p "$out/$scenario"; done

scenario=${scenarios[$SLURM_ARRAY_TASK_ID]:?--array is longer than the list}
exec python -m rig "+scenario=$scenario" world_size=2 "out=$out/$scenario" "$@"
