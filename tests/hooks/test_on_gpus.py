"""The path that the hooks take on real GPUs, which is written in plain torch operations so that it can run here."""

import contextlib
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from rig import devices, virtual
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.meter import Meter, Read
from rig.hooks.observer import Observer
from rig.hooks.readings import SWEEP_BYTES
from rig.store.events import InvalidSparse, Phase, Reduced, Unchecked, Updated
from tests.faults import data, gradient, hidden, placement, step  # noqa: F401 (they fill the register)
from tests.faults.cases import CASES
from tests.hooks.test_meter import fetched
from tests.toys import Net, roots

WAITING = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}
SILENT = {
    *("step.weights-differ", "step.gradients-differ", "step.state-differs", "step.untouched-rows", "gradient.stale"),
    *("gradient.non-finite", "gradient.invalid-sparse", "reduction.not-the-mean", "data.same-samples"),
    *("placement.operands-differ", "placement.update-lost"),
}


class Waits(TorchFunctionMode):
    """Notes the size of each tensor on a GPU that the host waits for."""

    def __init__(self):
        super().__init__()
        self.sizes, self.on = [], False

    def again(self):
        """torch lifts a mode for the whole of a call that it has seen, and so for all the hooks of a backward pass."""
        return self if self.on and self not in _get_current_function_mode_stack() else contextlib.nullcontext()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        waits = name in WAITING or (name == "coalesce" and not args[0].is_coalesced())
        if waits and virtual.device_of(args[0]) != "cpu":
            self.sizes.append(args[0].numel())
        return function(*args, **(kwargs or {}))


@pytest.mark.distributed(device="virtual", world_size=[1, 2])
def test_no_value_is_read_from_a_gpu(rank, device, monkeypatch):
    # The hooks usually see through virtual GPUs. Here they must keep to their rules.
    events, steps, waits = [], 5, Waits()
    monkeypatch.setattr(devices.current, "suspended", waits.again)
    with Observer(events.append, DeviceMeter(), in_script=True).installed():
        net = Net(rows=SWEEP_BYTES // 4).to(device)
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizers = [torch.optim.SGD(net.table.parameters()), torch.optim.SGD(net.head.parameters())]
        for number in range(2 + steps):
            model.zero_grad()
            waits.on = number >= 2
            with waits.again():
                model(torch.tensor([[number, rank, 7]], device=device)).sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
    assert not [event for event in events if isinstance(event, Unchecked)]
    assert waits.sizes == []
    assert sum(isinstance(event, Updated) for event in events) == 2 * (1 + steps)
    repeats = [event.gradients[0].repeats for event in events if isinstance(event, Reduced)]
    wanted = [1 + (number == rank) for number in range(1 + steps)]  # of the rank's own ids, and not of the reduced ones
    assert repeats[: 1 + steps] == (wanted if torch.distributed.get_world_size() > 1 else [])


@pytest.mark.parametrize("case", {c.code: c for c in CASES if c.code in SILENT}.values(), ids=lambda case: case.code)
def test_it_finds_the_same_faults(case, run, monkeypatch):
    monkeypatch.setenv("RIG_METER", "device")
    report = run(case.build(fixed=False), **{"device": "virtual", "parity": False, **case.keys})
    assert roots(report) == [(case.severity, case.code, case.tensor)], str(report)


@pytest.mark.parametrize("meter", [Meter, DeviceMeter])
def test_an_operand_that_is_changed_through_data_is_read_again(meter):
    events, net = [], Net()
    net.graph = torch.eye(2).to_sparse()
    observer = Observer(events.append, meter())
    with observer.installed():
        for number in range(3):
            net(torch.tensor([[1]]))
            observer.recorder.begin_step(number + 1)
            net.graph._indices().data[0, 1] += number
    assert [event.step for event in events if isinstance(event, InvalidSparse)] == [2]


@pytest.mark.parametrize("meter", [Meter, DeviceMeter])
@pytest.mark.parametrize("through_a_model", [True, False])
def test_an_evaluation_over_sparse_inputs_shows_progress(meter, through_a_model, monkeypatch):
    events, now, net = [], [0.0], torch.nn.Identity() if through_a_model else lambda batch: batch
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with Observer(events.append, meter(), in_script=True).installed(), torch.no_grad():
        for _ in range(32):
            now[0] += 1 / 16
            net(torch.sparse_coo_tensor([[0]], [1.0], (2,), check_invariants=False))
    assert sum(isinstance(event, Phase) for event in events) >= 7


@given(st.lists(st.integers(-1, 6), max_size=8), st.booleans(), st.data())
def test_both_meters_read_the_same(rows, coalesced, drawn):
    draw = st.lists(st.sampled_from([0.0, -0.0, 1.0, -3.0, float("inf"), float("nan")]), min_size=16, max_size=16)
    before, after = (torch.tensor(drawn.draw(draw)).view(8, 2) for _ in range(2))
    rows = torch.tensor(rows, dtype=torch.int64)
    sparse = torch.sparse_coo_tensor(
        rows[None], after[: len(rows)], (6, 2), is_coalesced=coalesced, check_invariants=False
    )

    def readings(meter):
        reads = [Read("peak", [sparse]), Read("peak", [after]), Read("finite", [before, after]), Read("peak", [rows])]
        values = [meter.measure(reads), meter.violation(sparse)]
        repeats = [meter.most_repeats(some) for some in ([rows], [rows[:3], rows[:0], rows, rows // 2])]
        old, new = (each.view(torch.int64).view(-1) for each in (before, after))
        windows = [(old[start:stop], new[start:stop].clone(), rows, start) for start, stop in ((0, 8), (2, 2), (3, 6))]
        firsts = [meter.first_changed_rows(some) for some in (windows[:1], windows, windows[::-1])]
        return fetched(meter, [*values, repeats, firsts])

    assert readings(Meter()) == readings(DeviceMeter())


def test_a_tensor_on_the_cpu_beside_real_gpus_needs_no_transfer():
    meter, reads = DeviceMeter(real_gpus=True), [Read(kind, [torch.arange(4.0)]) for kind in ("summary", "sketch")]
    assert meter.resolve(meter.measure(reads)) == Meter().measure(reads)
    assert meter.kernel == Meter().kernel


@given(st.integers(1, 5000), st.data(), st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]))
def test_any_flipped_bit_changes_a_fingerprint(size, drawn, dtype):
    tensor = torch.ones(size, dtype=dtype)
    flipped = tensor.clone()
    flipped.view(torch.uint8)[drawn.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << drawn.draw(st.integers(0, 7))
    reads = [Read("fingerprint", [each]) for each in (tensor, tensor.clone(), flipped)]
    for meter in (Meter(), DeviceMeter()):
        same, again, other = fetched(meter, meter.measure(reads))
        assert same == again != other
