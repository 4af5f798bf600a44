"""TorchRec: the dense part is checked, and each table is named as not checked."""

import importlib.util

import pytest
import torch
from torch import nn

import rig
from tests.toys import roots

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")

SHARDINGS = {"user": "table-wise", "item": "row-wise", "query": "column-wise", "country": "data-parallel"}
STEPS = 4


class Ranker(nn.Module):
    def __init__(self, device="meta"):
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        super().__init__()
        tables = [EmbeddingBagConfig(20, 8, name, feature_names=[name]) for name in SHARDINGS]
        self.bags, self.head = EmbeddingBagCollection(tables, device=torch.device(device)), nn.Linear(32, 1)

    def forward(self, ids):
        loss = self.head(self.bags(ids).values()).square().mean()
        return loss, loss.detach()


def batches(rank):
    from torchrec import KeyedJaggedTensor

    for step in range(STEPS):
        ids = torch.randint(20, (24,), generator=torch.Generator().manual_seed(2 * step + rank))
        yield KeyedJaggedTensor(list(SHARDINGS), ids, lengths=torch.full((12,), 2))


def train(rank, pipelined, lr=0.1):
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    torch.manual_seed(0)
    net, cpu = Ranker(), torch.device("cpu")
    _apply_optimizer_in_backward(torch.optim.SGD, net.bags.parameters(), {"lr": 0.1})
    layout = {
        "user": sharding_plan.table_wise(rank=1),
        "item": sharding_plan.row_wise(),
        "query": sharding_plan.column_wise(ranks=[0, 1]),
        "country": sharding_plan.data_parallel(),
    }
    plan = sharding_plan.construct_module_sharding_plan(net.bags, layout, local_size=2, world_size=2, device_type="cpu")
    model = DistributedModelParallel(net, device=cpu, plan=ShardingPlan({"bags": plan}))
    unfused = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(unfused, lambda parameters: torch.optim.Adam(parameters, lr))
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    if pipelined:
        pipeline, data = TrainPipelineSparseDist(model, optimizer, cpu), batches(rank)
        return [pipeline.progress(data).item() for _ in range(STEPS)]
    losses = []
    for batch in batches(rank):
        optimizer.zero_grad()
        (loss := model(batch)[0]).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.distributed(device="cpu")
def test_sharded_tables(rank, tmp_path):
    for pipelined in (False, True):
        plain = train(rank, pipelined)
        with rig.watch(out=tmp_path / f"pipelined-{pipelined}") as watch:
            assert train(rank, pipelined) == plain
        report = watch.report
        assert (report.verdict, report.findings) == ("pass", [])
        assert (report.checks["reduction"].compared, report.checks["step"].compared) == (2 * STEPS, 2 * 2 * STEPS)
        reasons = {each.what: each.reason for each in report.checks["step"].skipped}
        assert all(how in reasons.pop(f"bags.embedding_bags.{name}.weight") for name, how in SHARDINGS.items())
        assert not reasons
    with rig.watch(out=tmp_path / "faulty") as watch:
        train(rank, pipelined=True, lr=0.1 + rank)
    assert roots(watch.report)[0] == ("error", "step.hyperparameters-differ", "head.weight")


@pytest.mark.distributed(world_size=1, device="cpu")
def test_fused_tables_without_sharding(tmp_path):
    from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

    with rig.watch(out=tmp_path) as watch:
        net = fuse_embedding_optimizer(Ranker("cpu"), torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))
        optimizer = torch.optim.SGD(net.head.parameters(), 0.1)
        for batch in batches(0):
            optimizer.zero_grad()
            net(batch)[0].backward()
            optimizer.step()
    fused = [each.what for each in watch.report.checks["step"].skipped if "fused" in each.reason]
    assert (watch.report.verdict, watch.report.findings) == ("pass", [])
    assert fused == [f"bags.embedding_bags.{name}.weight" for name in SHARDINGS]
