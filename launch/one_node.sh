#!/bin/bash
# Starts the rig under torchrun on this machine.
#
#   RANKS=4 launch/one_node.sh +scenario=dlrm_ddp [KEY=VALUE ...]
#
# torchrun exits with 0 or 1 only. `python -m rig report OUT` exits with the verdict's own code.
set -euo pipefail

# `--` keeps torchrun from reading the rig's flags as its own.
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS:-2}" --max-restarts "${RESTARTS:-0}" \
    -m -- rig "$@"
