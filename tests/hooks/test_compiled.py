"""Reductions and updates under `torch.compile`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rig
from rig.hooks.observer import Observer
from rig.store.events import Unchecked, Updated
from tests.toys import my_rank, roots

STEPS = 3


def summing_hook(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def train(how, backend="eager", hook=None, optimizer=torch.optim.SGD, **options):
    """The weights, and the operations of each graph."""
    torch.manual_seed(0)
    graphs = []

    def compiler(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    model = net = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    if dist.is_initialized():
        model = DistributedDataParallel(net, **options)
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = optimizer(net.parameters(), 0.1)
    update = optimizer.step

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 10.0)
        update()

    if how == "wrapper":
        model = torch.compile(model, backend=compiler)
    elif how == "method":
        model.compile(backend=compiler)
    elif how == "step":
        step = torch.compile(step, backend=compiler)
    elif how in ("update", "full graph"):
        update = torch.compile(lambda: optimizer.step(), backend=compiler, fullgraph=how == "full graph")
    for number in range(STEPS):
        step(torch.arange(6.0).view(2, 3) / (1 + number + 7 * my_rank()))
    return [each.tolist() for each in net.parameters()], [graph for graph in graphs if graph]


def unwatched(*args, **kwargs):
    torch.compiler.reset()
    result = train(*args, **kwargs)
    torch.compiler.reset()
    return result


@pytest.mark.distributed(device="cpu")
def test_compiled_ddp_is_checked_and_unchanged(tmp_path):
    for how, backend in (("wrapper", "aot_eager"), ("method", "eager"), ("step", "eager")):
        plain = unwatched(how, backend)
        with rig.watch(out=tmp_path / how) as watch:
            assert train(how, backend) == plain
        checks = watch.report.checks
        assert (watch.report.verdict, roots(watch.report)) == ("pass", [])
        assert (checks["reduction"].compared, checks["step"].compared) == (2 * STEPS, 2 * 2 * STEPS)
        torch.compiler.reset()
        with rig.watch(out=tmp_path / f"{how}-summed") as watch:
            train(how, backend, summing_hook)
        assert {code for _, code, _ in roots(watch.report)} == {"reduction.not-the-mean"}


@pytest.mark.distributed(device="cpu")
def test_a_reduction_that_cannot_be_read_is_named(tmp_path):
    with rig.watch(out=tmp_path) as watch, torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        train("not at all")
    reduction = watch.report.checks["reduction"]
    assert (reduction.compared, "Python reducer" in reduction.skipped[0].reason) == (0, True)


class Traceable(torch.optim.Optimizer):
    """Unlike torch's own, it breaks no graph."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=self.defaults["lr"])


@pytest.mark.parametrize(("how", "optimizer"), [("update", torch.optim.Adam), ("full graph", Traceable)])
def test_a_compiled_update_is_read_or_named_and_is_counted(how, optimizer):
    plain, events = unwatched(how, optimizer=optimizer), []
    with (observer := Observer(events.append, in_script=True)).installed():
        assert train(how, optimizer=optimizer) == plain
    read = sum(isinstance(event, Updated) for event in events)
    named = [event.what for event in events if isinstance(event, Unchecked) and event.family == "step"]
    assert (read, named) == ((STEPS, []) if how == "update" else (0, ["the updates in a compiled graph"]))
    assert observer.recorder.step == STEPS - 1


def test_eager_warm_up_steps_give_no_verdict_on_compiled_ones(tmp_path):
    torch.compiler.reset()
    with rig.watch(out=tmp_path) as watch:
        net = nn.Linear(2, 1)
        optimizer = Traceable(net.parameters(), 0.1)
        compiled = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
        for update in (optimizer.step, optimizer.step, compiled, compiled):
            optimizer.zero_grad()
            net(torch.randn(3, 2)).sum().backward()
            update()
    assert (watch.report.verdict, roots(watch.report)) == ("incomplete", [("warning", "run.not-checked", None)])
    assert watch.report.checks["step"].status == "not_checked"


def test_a_function_that_was_compiled_before_the_hooks_is_named(tmp_path):
    net = nn.Linear(2, 1)
    optimizer, compiled = torch.optim.SGD(net.parameters(), 0.1), torch.compile(lambda x: net(x), backend="eager")
    for number, forward in enumerate((net, compiled)):
        forward(torch.ones(3, 2))
        with rig.watch(out=tmp_path / str(number)) as watch:
            optimizer.zero_grad()
            forward(torch.ones(3, 2)).sum().backward()
            optimizer.step()
        named = "the inside of compiled regions" in [each.what for each in watch.report.checks["data"].skipped]
        assert (watch.report.verdict, named) == ("pass", forward is compiled)
