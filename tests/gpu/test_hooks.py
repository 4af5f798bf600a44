"""What only a real GPU can confirm of the hooks. tests/hooks has the same cases with stand-ins."""

import pytest
import torch

from rig.launch import verdicts
from rig.sparse.sketches import sketch
from rig.store.folder import RunFolder
from tests.toys import Net, Toy, roots

pytestmark = pytest.mark.gpu

GRAPHED = """
import time, torch

net, x = torch.nn.Linear(4, 1).cuda(), torch.ones(8, 4).cuda()
optimizer, side, graph = torch.optim.SGD(net.parameters(), 0.01), torch.cuda.Stream(), torch.cuda.CUDAGraph()

def step():
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()

side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        step()
torch.cuda.current_stream().wait_stream(side)
with torch.cuda.graph(graph):
    step()
for _ in range(250):
    graph.replay()
    time.sleep(0.1)
"""

STALLED = """
import datetime, os, time, torch, torch.distributed as dist

torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=15))
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step in range(5):
    time.sleep(999 if (rank, step) == (1, 3) else 0)
    optimizer.zero_grad()
    net(torch.randn(8, 4).cuda() + rank).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture
def watch(command, tmp_path):
    def watch(script, *options, **variables):
        (tmp_path / "train.py").write_text(script)
        command("watch", "--out", "out", *options, "train.py", **variables)
        return verdicts.current(RunFolder(tmp_path / "out"))

    return watch


def test_a_script_captures_a_graph_and_replays_it_beyond_the_timeout(watch):
    report = watch(GRAPHED, "--timeout", 20)
    assert (report.exit_code, roots(report)) == (3, [("warning", "run.not-checked", None)])
    assert report.checks["step"].status == "not_checked"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 real GPUs")
def test_nccls_timeout_names_the_rank_that_slept(watch):
    first = watch(STALLED, "--nproc-per-node", 2, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500").findings[0]
    assert (first.code, first.severity, first.ranks) == ("run.stall", "error", [1])
    assert "during backward for rank 1" in first.message


@pytest.mark.parametrize("table", ["EmbeddingBag", "Embedding"])
def test_an_id_out_of_range_is_explained(run, table):
    class BadId(Toy):
        def model(self):
            net = Net()
            net.table = getattr(torch.nn, table)(30, 4)
            return net

        def loss(self, model, batch):
            return model(batch[0] + 30 * (self.step == 2)).square().mean()

    report = run(BadId(), strategy="single", device="cuda")
    assert roots(report) == [("error", "gradient.id-out-of-range", "table.weight")]


def test_a_gradient_of_2_to_the_31_values_is_sketched():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB on the GPU")
    dense = torch.zeros(2**24, 128, device="cuda")
    dense[-1] = 1
    sparse = torch.sparse_coo_tensor([[2**24 - 1]], dense[-1:], dense.shape, device="cuda")
    torch.testing.assert_close(sketch(dense), sketch(sparse), check_dtype=False, rtol=1e-4, atol=1e-4)
