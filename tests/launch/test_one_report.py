"""A Workload, a script and a test that train alike get the same report."""

import sys

import pytest
import torch  # noqa: F401  # pytester unloads what a session imported, and torch cannot be loaded twice

import rig.testing.controller  # so that the session below shares this process's fork server
from rig.launch import verdicts
from rig.store.folder import RunFolder

pytestmark = pytest.mark.slow

TRAINING = """
import torch, torch.distributed as dist
import rig

class Diverging(rig.Workload):
    def model(self):
        return torch.nn.Embedding(6, 2, sparse=True, max_norm=0.1)
    def batch(self, step, rank, world_size):
        return torch.tensor([rank + 2 * step])
    def loss(self, model, batch):
        torch.cuda.memory_allocated()
        return model(batch).square().sum()
    def optimizers(self, model):
        return torch.optim.SGD(model.parameters(), 0.1)

def train():
    rank, workload = dist.get_rank(), Diverging()
    model = workload.model().to(rank)
    ddp, optimizer = torch.nn.parallel.DistributedDataParallel(model), workload.optimizers(model)
    for step in range(3):
        optimizer.zero_grad()
        workload.loss(ddp, workload.batch(step, rank, 2).to(rank)).backward()
        optimizer.step()

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.cuda.set_device(dist.get_rank())
    train()
"""
TEST = """
import pytest, diverging

@pytest.mark.distributed(checks=True, device="virtual")
def test_it():
    diverging.train()
"""


def essence(folder):
    report = verdicts.stored(RunFolder(folder))
    findings = [
        (each.code, each.severity, each.step, each.tensor, each.ranks, each.caused_by) for each in report.findings
    ]
    families = {name: each.status for name, each in report.checks.items() if name != "parity"}
    run = report.run
    return report.verdict, report.emulated, findings, families, report.heat_map, run.backend, run.steps, run.dtype


def test_all_three(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    pytester.makepyfile(diverging=TRAINING, test_it=TEST)
    pytester.syspathinsert()
    keys = {"strategy": "ddp", "device": "virtual", "backend": "gloo", "steps": 3, "parity": False}
    rig.run({"_target_": "diverging.Diverging"}, out="workload", **keys)
    flags = ["--nproc-per-node=2", "--virtual-gpus=2", "--out=script"]
    pytester.run(sys.executable, "-m", "rig", "watch", *flags, "diverging.py")
    pytester.inline_run("--basetemp=base").assertoutcome(failed=1)
    (test,) = pytester.path.glob("base/ranks/*")

    expected = essence(pytester.path / "workload")
    assert essence(pytester.path / "script") == essence(test) == expected
    assert {"step.weights-differ", "run.approximated"} <= {finding[0] for finding in expected[2]}
    assert expected[4] is not None
