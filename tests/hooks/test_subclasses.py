"""Tensor subclasses and modules that raise when the hooks read them."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import rig
from tests.toys import Net, roots
from tests.watch.test_inside import train


def refusing(refused):
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if refused in (func.__name__, getattr(getattr(func, "__self__", None), "__name__", None)):
                raise RuntimeError(f"no {refused}")
            return super().__torch_function__(func, types, args, kwargs)

    return torch.ones(2).as_subclass(Refusing)


@pytest.mark.parametrize("refused", ["is_nested", "layout", "shape", "device", "requires_grad", "detach"])
def test_an_unsupported_tensor_is_named_and_the_rest_is_checked(refused, tmp_path):
    net = Net()
    net.register_buffer("buffer", refusing(refused))
    net.others = {"kept": refusing(refused), "fake": FakeTensorMode().from_tensor(torch.ones(2))}
    with rig.watch(out=tmp_path) as watch:
        train(net)
    step = watch.report.checks["step"]
    assert (watch.report.verdict, roots(watch.report), step.compared) == ("pass", [], 4 * 3)
    assert {"buffer", "others['kept']"} <= {each.what for each in step.skipped}


def test_an_unsupported_input_does_not_end_the_script(tmp_path):
    with rig.watch(out=tmp_path) as watch:
        net = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        net(refusing("layout")).as_subclass(torch.Tensor).sum().backward()
        optimizer.step()
    assert (watch.report.verdict, roots(watch.report)) == ("pass", [])


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.distributed(device="cpu")
def test_a_torchscript_submodule_is_checked(rank, tmp_path):
    def run(name, convert, lr):
        with rig.watch(out=tmp_path / name) as watch:
            inner = convert(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh()))
            model = nn.parallel.DistributedDataParallel(nn.Sequential(inner, nn.Linear(2, 1)))
            optimizer = torch.optim.SGD(model.parameters(), lr)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(4, 2) + rank).square().mean().backward()
                optimizer.step()
        return watch.report

    for name, convert in (("script", torch.jit.script), ("trace", lambda net: torch.jit.trace(net, torch.randn(4, 2)))):
        report = run(name, convert, 0.1)
        assert (report.verdict, roots(report), report.checks["reduction"].compared) == ("pass", [], 6 * 3)
        assert "the inside of TorchScript modules" in [each.what for each in report.checks["gradient"].skipped]
    assert roots(run("faulty", torch.jit.script, 0.1 + rank))[0] == (
        "error",
        "step.hyperparameters-differ",
        "0.0.weight",
    )


@pytest.mark.distributed(device="cpu")
def test_a_model_built_of_anothers_parts_outlives_it(rank, tmp_path):
    with rig.watch(out=tmp_path) as watch:
        pretrained = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 9)})
        if rank == 0:
            pretrained.load_state_dict(pretrained.state_dict())
        model = nn.parallel.DistributedDataParallel(nn.Sequential(pretrained["body"], nn.Linear(2, 1)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 2) + rank).square().mean().backward()
            optimizer.step()
            pretrained = None
    assert (watch.report.verdict, roots(watch.report), watch.report.checks["reduction"].compared) == ("pass", [], 4 * 3)
