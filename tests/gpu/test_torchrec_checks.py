"""What only real GPUs can confirm of TorchRec: fused Adam, the CUDA kernels' arithmetic, side streams and UVM."""

import importlib.util

import pytest
import torch

import rig
from tests.checks.pairs import skipped
from tests.toys import roots

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed"),
    pytest.mark.distributed(world_size=[1, 2], device="cuda", backend="nccl"),
]


@pytest.fixture
def r():
    from tests import ranker

    if not torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::bounds_check_indices", "CUDA"):
        pytest.skip("needs FBGEMM's CUDA build, fbgemm-gpu")
    return ranker


@pytest.mark.parametrize("pooling", ["SUM", None])
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "Adam"])
def test_a_pipeline_on_side_streams_passes_unchanged(r, device, tmp_path, optimizer, pooling):
    def train():
        job = r.Job(r.Ranker(pooling=pooling), getattr(torch.optim, optimizer), device=torch.device(device))

        def delay(*_):  # a read that does not wait for the stream of the ids would come too early
            torch.cuda._sleep(50_000_000)

        send = job.net.tables.input_dist
        job.net.tables.input_dist = lambda *arguments: delay() or send(*arguments)
        return job.pipeline().weights()

    plain = train()
    with rig.watch(out=tmp_path) as watch:
        weights = train()
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    assert (watch.report.verdict, watch.report.findings) == ("pass", [])
    assert ("how far the rows" in skipped(watch.report, "step")) == (optimizer == "Adam")


@pytest.mark.parametrize("counted", [True, False])
def test_fused_adam_needs_its_step_count_back(r, device, tmp_path, counted):
    with rig.watch(out=tmp_path) as watch:
        first = r.Job(r.Ranker(), torch.optim.Adam, device=torch.device(device)).train()
        job = r.Job(r.Ranker(), torch.optim.Adam, device=torch.device(device))
        job.model.load_state_dict(first.model.state_dict())
        job.model.fused_optimizer.load_state_dict(first.model.fused_optimizer.state_dict())
        if counted:
            job.model.fused_optimizer.set_optimizer_step(r.STEPS)
        job.train(first=r.STEPS)
    assert {code for _, code, _ in roots(watch.report)} == (set() if counted else {"step.lost-on-resume"})


def test_the_kernel_uses_the_rate_that_forward_had(r, device, tmp_path):
    with rig.watch(out=tmp_path) as watch:
        job = r.Job(r.Ranker(), torch.optim.SGD, device=torch.device(device))
        for step in range(r.STEPS):
            loss = job.model(job.batch(step).to(job.device))[0]
            job.optimizer.zero_grad()
            loss.backward()
            job.optimizer.step()
            for group in job.optimizer.param_groups:
                group["lr"] /= 2
    assert {each.code for each in watch.report.findings} == {"step.setting-ignored"}


def test_a_cached_table_is_not_checked(r, device, tmp_path):
    cached = {"user": r.sharding_plan.table_wise(rank=0, compute_kernel="fused_uvm_caching")}
    with rig.watch(out=tmp_path) as watch:
        r.Job(r.Ranker(), layout=r.four_shardings() | cached, device=torch.device(device)).train()
    assert (watch.report.verdict, watch.report.findings) == ("pass", [])
    assert "user.weight: the fused_uvm_caching kernel" in skipped(watch.report, "step")
