#!/bin/bash
# Starts one node's share of a run under torchrun. Run the same line on every node, with an `out` that all of them see.
#
#   NODES=2 RANKS=4 HEAD=node1:29400 launch/multi_node.sh +scenario=dlrm_ddp out=/shared/run [KEY=VALUE ...]
#
# RANKS is for each node. HEAD is one of the nodes, with a port that no other job uses there.
set -euo pipefail

exec torchrun --nnodes "${NODES:-2}" --nproc-per-node "${RANKS:-2}" --max-restarts "${RESTARTS:-0}" \
    --rdzv-backend c10d --rdzv-endpoint "${HEAD:?set HEAD=HOST:PORT}" --rdzv-id "${JOB:-rig}" \
    -m -- rig "$@"
