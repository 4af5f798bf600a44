"""What Triton's interpreter and an imitated stream cannot show of the kernel and its transfers."""

import pytest
import torch
from msgspec import structs

from rig.hooks.device_meter import DeviceMeter
from rig.hooks.observer import Observer
from rig.sparse import gpu_kernel, scan
from rig.sparse.reads import Read
from rig.store.events import Unchecked, Updated
from tests.hooks.test_meter import fetched
from tests.sparse.random_reads import HOSTILE_IDS, assert_same, like_reads, random_reads
from tests.sparse.with_triton import agree
from tests.toys import Net

pytestmark = pytest.mark.gpu
BUSY = 10**9  # cycles of a GPU


def moved(tensor, device):
    """With its offset and strides, which `to` would not keep."""
    if tensor.is_sparse:
        parts = (moved(each, device) for each in (tensor._indices(), tensor._values()))
        return torch.sparse_coo_tensor(*parts, tensor.shape, is_coalesced=tensor.is_coalesced(), check_invariants=False)
    if tensor.layout is not torch.strided or tensor.is_conj():
        return tensor.to(device)
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device)
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(whole.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def on(device, read):
    ids = None if read.ids is None else read.ids.to(device)
    return structs.replace(read, tensors=[moved(each, device) for each in read.tensors], ids=ids)


@pytest.fixture
def meter():
    meter = DeviceMeter(real_gpus=True)
    fetched(meter, meter.fingerprint(torch.ones(1, device="cuda")))  # it compiles, and makes its buffers
    assert meter.kernel == ("Triton", "")
    return meter


@pytest.mark.parametrize("seed", range(3))
def test_it_reads_as_the_cpu_does_on_every_gpu_at_once(seed):
    reads, gpus = random_reads(seed, 1000) + like_reads(seed, 400), torch.cuda.device_count()
    agree(reads, [on(f"cuda:{index % gpus}", read) for index, read in enumerate(reads)])
    assert torch.cuda.current_device() == 0


def test_the_torch_version_reads_as_the_cpu_does(monkeypatch):
    monkeypatch.setattr(gpu_kernel, "_loaded", {})
    monkeypatch.setenv("RIG_TRITON", "0")
    meter, reads = DeviceMeter(real_gpus=True), random_reads(0, 300)
    for read, got in zip(reads, fetched(meter, meter.measure(on("cuda", each) for each in reads)), strict=True):
        assert_same(read, got, scan.measure(read))


def test_hostile_ids_and_freed_memory_leave_the_device_working(meter):
    table = torch.ones(4, 3, device="cuda")
    reads = [Read("peak", [table], ids=torch.tensor(ids, device="cuda")) for ids in (HOSTILE_IDS, [3, 4])]
    assert fetched(meter, meter.measure(reads)) == [0.0, 1.0]
    table.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        meter.fingerprint(table)
    torch.cuda.synchronize()


def test_offsets_beyond_2_to_the_32(meter):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB on the GPU")
    table = torch.zeros(2**25 + 1, 128, dtype=torch.float16, device="cuda")
    table[-1, -1], last = 3, torch.tensor([2**25], device="cuda")
    reads = [Read("peak", [table]), Read("peak", [table.view(-1)]), Read("peak", [table], ids=last)]
    assert fetched(meter, meter.measure(reads)) == [3.0] * 3


def test_a_sketch_is_the_same_each_time(meter):
    read = Read("sketch", [torch.randn(5000, 3000, device="cuda")])
    alone, batch = fetched(meter, [meter.measure([read]), meter.measure([read] * 8)])
    assert batch == alone * 8


def test_a_busy_stream_is_neither_waited_for_nor_overtaken(meter):
    """Each temporary tensor is freed, and each table of jobs written, long before its kernel runs."""
    side = torch.cuda.Stream()
    for cycles in (0, 2 * BUSY):  # CUDA may wait for the device when it first loads a kernel or pins a buffer
        pending = []
        with torch.cuda.stream(side):
            torch.cuda._sleep(cycles)
            for number in range(20):
                values = torch.full((1000 + number,), float(number), device="cuda")
                pending.append(meter.measure([Read("peak", [values]), Read("peak", [-2 * values])]))
        meter.transfers.send()
        assert not (cycles and meter.transfers.has_ended(meter.transfers.latest()))
        assert fetched(meter, pending) == [[number, 2 * number] for number in range(20)]


@pytest.mark.parametrize("light", [False, True])
def test_a_watched_step_ends_before_its_kernels_do(light):
    events = []
    observer = Observer(events.append, DeviceMeter(real_gpus=True), in_script=True, light=light)
    observer.recorder.runs_ahead = True
    with observer.installed():
        net, ids = Net(sparse=False).cuda(), torch.tensor([[1, 2]], device="cuda")
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        for step in range(22):
            if step == 20:
                torch.cuda.synchronize()
                torch.cuda._sleep(BUSY)
            optimizer.zero_grad()
            net(ids).sum().backward()
            optimizer.step()
        assert not torch.cuda.current_stream().query()
        observer.recorder.flush()
    assert [each.step for each in events if isinstance(each, Updated)] == list(range(22))
    assert not [each for each in events if isinstance(each, Unchecked)]
