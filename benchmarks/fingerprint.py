"""Fingerprinting a dense tensor against summing it, on one thread: python -m benchmarks.fingerprint [DEVICE]"""

import statistics
import sys
import time

import torch

from rig.hooks.device_meter import DeviceMeter
from rig.hooks.meter import Meter

MEBIBYTES = 512
ROUNDS = 15

if __name__ == "__main__":
    torch.set_num_threads(1)
    tensor = torch.rand(MEBIBYTES << 18, device=sys.argv[1] if sys.argv[1:] else "cpu")
    meter = DeviceMeter() if tensor.is_cuda else Meter()

    def fingerprint() -> str:
        pending = meter.fingerprint(tensor)
        meter.fetch()
        return meter.resolve(pending)

    work = {"sum": lambda: tensor.sum().item(), "fingerprint": fingerprint}
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(ROUNDS):
        for name, do in work.items():
            began = time.perf_counter()
            do()
            times[name].append(time.perf_counter() - began)
    speeds = {name: tensor.nbytes / statistics.median(each) / 1e9 for name, each in times.items()}
    print(f"sum {speeds['sum']:.1f} GB/s, fingerprint {speeds['fingerprint']:.1f} GB/s: ", end="")
    print(f"{speeds['fingerprint'] / speeds['sum']:.0%} of the bandwidth")
