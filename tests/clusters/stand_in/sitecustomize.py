"""On PYTHONPATH, this shows the rig's fork server and its count of GPUs a node with four, which no cgroup hides.

A rank notes the GPU that it selects, and ends there.
"""

import os
import sys
import time
from pathlib import Path


def reachable():
    return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",") if gpu]


def select(device):
    seen = f"{os.environ.get('CUDA_VISIBLE_DEVICES')} {os.environ['LOCAL_RANK']} {reachable()[device.index]}"
    Path(f"rank-{os.environ['RANK']}.gpu").write_text(f"{os.uname().nodename} {seen}")
    while len(list(Path().glob("rank-*.gpu"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.05)
    os._exit(1)


command = " ".join(sys.orig_argv)
if "device_count" in command:  # spares the import of torch
    print(len(reachable()), flush=True)
    os._exit(0)
if "rig.launch.fork.server" in command:
    import torch

    torch.cuda.is_available = lambda: bool(reachable())
    torch.cuda.device_count = lambda: len(reachable())
    torch.cuda.set_device = select
