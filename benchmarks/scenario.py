"""The wall time of a whole checked run, against torchrun of the same loop: python -m benchmarks.scenario"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
COMMANDS = {
    "rig": ["rig", "+scenario=spmm_ddp"],
    "torchrun": [*TORCHRUN, str(Path(__file__).parent / "scripts/spmm.py")],
}

if __name__ == "__main__":
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(ROUNDS):
            for name, command in COMMANDS.items():
                began = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", *command], cwd=scratch, env=environment, check=True, capture_output=True
                )
                times[name].append(time.perf_counter() - began)
    ours, theirs = map(statistics.median, times.values())
    print(f"rig +scenario=spmm_ddp {ours:.2f} s, torchrun {theirs:.2f} s: {ours / theirs:.2f}x")
