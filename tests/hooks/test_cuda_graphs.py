"""CUDA graphs, with stand-ins for torch's class and for the state of its streams."""

import contextlib
import gc
import json
import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rig.hooks import activities, process_groups
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.meter import Meter
from rig.hooks.observer import Observer
from rig.replay.trace import Trace
from rig.store.events import Phase, Started, Unchecked, Updated
from tests.checks.stored import ending, judged
from tests.toys import Net, roots

IDS = torch.tensor([[1, 2, 3]])
TRAINING = ("step", "gradient", "reduction")


class Graph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        pass


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def graph_class(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)


@contextlib.contextmanager
def by_torch():
    graph = Graph()
    graph.capture_begin()
    yield graph
    graph.capture_end()


@contextlib.contextmanager
def by_another_library():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


def trainer(rows=30):
    net = Net(rows)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        torch.sparse_coo_tensor([[0]], [1.0], (2,), check_invariants=False)
        net(IDS).sum().backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def watched(events, meter=DeviceMeter):
    observer = Observer(events.append, meter(), in_script=True)
    observer.recorder.tell(Started(torch="2.13.0", device=None, emulated=False))
    with observer.installed():
        yield observer
        observer.journal_final()
        observer.journal_finish()


@pytest.mark.parametrize("capturing", [by_torch, by_another_library])
def test_a_capture_holds_the_scripts_operations_alone(capturing, tmp_path):
    def captured():
        step, freed = trainer(), [trainer(rows=100_000)]  # its table is read as it is freed
        freed[0](), step()
        with Trace({}).recording(), capturing(), Operations() as operations:
            step()
            freed.clear()
            gc.collect()
        step()
        return operations.seen

    events = []
    with watched(events):
        seen = captured()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trace, "recording", contextlib.nullcontext)
        assert seen == captured()
    report = judged(tmp_path, [events], [ending()])
    assert roots(report) == [("warning", "run.not-checked", None)]
    assert all("the work in CUDA graphs" in [each.what for each in report.checks[name].skipped] for name in TRAINING)
    assert "the final weights" in [each.what for each in report.checks["step"].skipped]


@pytest.mark.parametrize("warm_up", [0, 2])
def test_training_by_replays_shows_progress_and_is_not_checked(warm_up, tmp_path):
    events = []
    with watched(events):
        step = trainer()
        for _ in range(warm_up):
            step()
        with by_torch() as graph:
            step()
        assert sum(isinstance(each, Updated) for each in events) == warm_up
        for _ in range(3):
            time.sleep(0.21)
            graph.replay()
    assert sum(isinstance(each, Phase) and each.name == "replaying a CUDA graph" for each in events) == 3
    report = judged(tmp_path, [events], [ending()])
    assert (report.verdict, {report.checks[name].status for name in TRAINING}) == ("incomplete", {"not_checked"})
    assert any(each.message.startswith("The optimizer's step is in a CUDA graph") for each in report.findings)


def test_updates_outside_the_graph_are_checked_step_by_step(tmp_path):
    events = []
    with watched(events):
        net = Net(sparse=False)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        with by_torch() as graph:
            net(IDS).sum().backward()
        for _ in range(3):
            graph.replay()
            for parameter in net.parameters():
                parameter.grad.mul_(0.9)
            optimizer.step()
    assert [each.step for each in events if isinstance(each, Updated)] == [0, 1, 2]
    report = judged(tmp_path, [events], [ending()])
    assert (roots(report), report.checks["step"].status) == ([], "passed")


def test_a_capture_that_cannot_begin_leaves_the_hooks_on(monkeypatch):
    monkeypatch.setattr(Graph, "capture_begin", lambda graph: 1 / 0)
    events = []
    with watched(events, Meter):
        with pytest.raises(ZeroDivisionError):
            Graph().capture_begin()
        trainer()()
    assert [type(each) for each in events if isinstance(each, Updated | Unchecked)] == [Updated]


def test_cuda_is_not_asked_before_the_script_has_used_it(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: asked.append(True))
    with watched([]):
        trainer()()
    assert not asked


def test_nccls_events_are_queried_on_the_ranks_own_gpu_and_never_in_a_capture(monkeypatch):
    calls = []
    activities.begin("backward")
    entry = {"profiling_name": "nccl:all_reduce", "time_created_ns": time.time_ns() + 1000, "timeout_ms": 600_000}
    entry |= {"retired": False, "state": "scheduled", "collective_seq_id": 4, "process_group": ["0"], "input_sizes": []}

    def dump(*_):
        calls.append("query")
        return json.dumps({"entries": [entry]})

    with Observer([].append).installed():
        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", dump, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda device: device == 2, raising=False)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        monkeypatch.setattr(torch.cuda, "set_device", calls.append)
        with by_torch():
            process_groups.latest_collective()
        assert calls == []
        pending = process_groups.latest_collective()
    assert calls == [2, "query"]
    assert (pending.name, pending.backend, pending.during) == ("all_reduce", "nccl", "backward")
    assert pending.deadline == pytest.approx(entry["time_created_ns"] / 1e9 + 600, abs=1e-3, rel=0)
