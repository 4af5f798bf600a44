"""The pytest plugin against torch's MultiProcessTestCase and torchrun: `python -m benchmarks.plugin [TESTS]`.

All three run the same small 2-rank DDP body on the CPU. Times are those of whole commands, start-up included.
The bar is for wall time. CPU time, over all of a command's processes, is less disturbed by a busy machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

BODY = """
import torch
import torch.distributed as dist
from torch import nn

def train(rank, world_size, device="cpu"):
    model = nn.Sequential(nn.EmbeddingBag(100, 8, sparse=True), nn.Linear(8, 1)).to(device)
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        ddp(torch.tensor([[rank, step, 7]], device=device)).sum().backward()
        optimizer.step()
    tables = [torch.empty_like(model[0].weight) for _ in range(world_size)]
    dist.all_gather(tables, model[0].weight.detach())
    assert all(torch.equal(table, tables[0]) for table in tables)
"""
WITH_PLUGIN = """
import pytest
from body import train

@pytest.mark.distributed(world_size=2, device="{device}")
@pytest.mark.parametrize("number", range({tests}))
def test_ddp(rank, world_size, device, number):
    train(rank, world_size, device)
"""
_WITH_TORCH = """
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase
from body import train

class TestDDP(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def check(self):
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
        train(self.rank, 2)
        dist.barrier()

for number in range({tests}):
    setattr(TestDDP, f"test_{{number}}", TestDDP.check)
"""
_SCRIPT = """
import os
import torch.distributed as dist
from body import train

dist.init_process_group("gloo")
train(dist.get_rank(), 2)
dist.barrier()
os._exit(0)  # gloo's threads can abort in the interpreter's teardown, which also takes time
"""
# torchrun's store listens on every address, so it gets a network of its own.
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
_FURTHER = 40


def _clocks() -> np.ndarray:
    now = os.times()
    return np.array([now.elapsed, now.children_user + now.children_system])


def timed(command: list[str], folder: Path, expected: str = "") -> np.ndarray:
    """Wall and CPU seconds."""
    began = _clocks()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode or expected not in done.stdout:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return _clocks() - began


def under_pytest(source: str, tests: int, folder: Path, *flags: str, device: str = "cpu") -> np.ndarray:
    name = f"test_{len(list(folder.glob('test_*')))}.py"
    (folder / name).write_text(source.format(tests=tests, device=device))
    return timed([sys.executable, "-m", "pytest", "-q", name, *flags], folder, f"{tests} passed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=int, nargs="?", default=20)
    tests = parser.parse_args().tests
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "body.py").write_text(BODY)
        (folder / "script.py").write_text(_SCRIPT)
        ours, further, launches, theirs = [], [], [], []
        for turn in range(3):
            ours.append(under_pytest(WITH_PLUGIN, tests, folder))
            further.append((under_pytest(WITH_PLUGIN, tests + _FURTHER, folder) - ours[-1]) / _FURTHER)
            launches.append(timed([*_ISOLATED, *_TORCHRUN, "script.py"], folder))
            if turn == 1:
                theirs.append(under_pytest(_WITH_TORCH, tests, folder))
    missed = False
    for what, own, peer, other, bar in (
        (f"{tests} tests", ours, "MultiProcessTestCase", theirs, 10),
        ("each further test", further, "a torchrun launch", launches, 25),
    ):
        for clock, mine, its in zip(("wall", "CPU"), np.median(own, 0), np.median(other, 0), strict=True):
            print(f"{clock:4} {what}: {mine:.2f} s; {peer}: {its:.2f} s; ratio 1/{its / mine:.1f} (the bar is 1/{bar})")
            missed |= clock == "wall" and mine * bar > its
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
