from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rig.training.batches import moved
from tests.toys import Net, Toy


class TellingNet(Net):
    def forward(self, ids):
        output = super().forward(ids)
        print("saw", self.head.weight.dtype, output.dtype, output.device)
        return output


class Telling(Toy):
    def __init__(self, sparse=False):
        self.sparse = sparse

    def model(self):
        return TellingNet(sparse=self.sparse)

    def loss(self, model, batch):
        print("wrapped by", type(model).__module__, dist.is_initialized() and dist.get_backend())
        return super().loss(model, batch)


def log(report, rank=0):
    assert report.verdict == "pass", str(report)
    return Path(report.run.out, f"attempt-0/rank-{rank}/output.log").read_text()


@pytest.mark.parametrize("strategy", ["dp", "ddp"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "name"), [("bf16", "torch.bfloat16"), ("fp16", "torch.float16")])
def test_dtypes_reach_the_last_device(dtype, name, autocast, strategy, run):
    report = run(Telling(), strategy=strategy, dtype=dtype, autocast=autocast, device="virtual", steps=1)
    assert f"saw {'torch.float32' if autocast else name} {name} cuda:1" in log(report, (strategy == "ddp" and 1) or 0)
    assert ["CPU's autocast" in finding.message for finding in report.findings] == [True] * autocast


@pytest.mark.parametrize(
    ("sparse", "device", "backend", "warned"),
    [(False, "virtual", "nccl", False), (True, "virtual", "gloo", True), (True, "cpu", "gloo", False)],
)
def test_the_back_end_follows_the_gradients(sparse, device, backend, warned, run):
    report = run(Telling(sparse), device=device)
    assert f"wrapped by torch.nn.parallel.distributed {backend}" in log(report)
    assert (report.run.backend, report.emulated) == (backend, device == "virtual")
    assert [finding.code for finding in report.findings] == ["placement.needs-gloo"] * warned


def test_the_seed_decides_the_run(run):
    first, again, other = (run(Toy(), seed=seed).losses for seed in (1, 1, 2))
    assert first == again != other


def test_a_long_run_keeps_few_losses_with_both_ends(run):
    steps = [step for step, _ in run(Toy(), strategy="single", device="cpu", steps=1203, parity=False).losses[0]]
    assert steps == [*range(0, 1203, 2)]


def test_a_method_that_returns_the_wrong_thing_is_named(run):
    class Forgetful(Toy):
        def optimizer(self, model):
            pass

    assert "Workload.optimizers returned a NoneType" in run(Forgetful()).findings[0].message


def test_batch_dim(run):
    class TimeFirstNet(nn.Linear):
        def forward(self, x):
            print("share", list(x.shape))
            return super().forward(x)

    class TimeFirst(Toy):
        batch_dim = 1

        def model(self):
            return TimeFirstNet(2, 1)

        def batch(self, step, rank, world_size):
            return torch.ones(5, 8, 2), torch.zeros(5, 8, 1)

    assert "share [5, 4, 2]" in log(run(TimeFirst(), strategy="dp"))


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Plain:
    def __init__(self, x):
        self.x, self.itself = x, self


def test_any_structure_is_moved_and_the_original_stays():
    floats, ids = torch.ones(2), torch.arange(2)
    pair = namedtuple("pair", "a b")
    batch = {
        "list": [floats, "text", None],
        "pair": pair(ids, floats.to_sparse()),
        "objects": (Frozen(floats), Plain(floats)),
    }
    result = moved(batch, torch.device("cpu"), torch.bfloat16)
    tensors = [result["list"][0], result["pair"].b, *(each.x for each in result["objects"])]
    assert [tensor.dtype for tensor in tensors] == [torch.bfloat16] * 4
    assert (result["pair"].a.dtype, result["list"][1:]) == (torch.int64, ["text", None])
    assert batch["objects"][1].x is batch["list"][0] is floats
