#!/bin/bash
# Starts the rig under torchrun on this machine.
#
#   RANKS=4 launch/one_node.sh +scenario=dlrm_ddp [KEY=VALUE ...]
#
# torchrun exits with 0 or 1 only. `python -m rig report OUT` exits with the verdict's own code.
set -euo pipefail

# --standalone would listen on every address. With a file store that the workers do not share, torchrun listens on none.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# `--` keeps torchrun from reading the rig's flags as its own.
exec torchrun --nnodes 1 --nproc-per-node "${RANKS:-2}" --max-restarts "${RESTARTS:-0}" \
    --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-id "rig-$$" --local-addr 127.0.0.1 \
    -m -- rig "$@"
