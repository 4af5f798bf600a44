"""TorchRec as it is written for CUDA. Its sharded tables must train as plain ones do in one process on the CPU."""

import copy
import importlib.util

import pytest
import torch
from torch import nn

import rig
from rig.virtual import NotEmulated

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed"),
    pytest.mark.distributed(
        device=["virtual", pytest.param("cuda", marks=pytest.mark.gpu)], backend="nccl", timeout=90
    ),
]

BAGS, SEQUENCES = ["user", "item", "query", "country"], ["history", "basket"]


class Ranker(nn.Module):
    def __init__(self):
        import torchrec

        super().__init__()
        torch.manual_seed(0)
        bags = [torchrec.EmbeddingBagConfig(20, 8, name, feature_names=[name]) for name in BAGS]
        sequences = [torchrec.EmbeddingConfig(20, 8, name, feature_names=[name]) for name in SEQUENCES]
        self.bags, self.sequences = torchrec.EmbeddingBagCollection(bags), torchrec.EmbeddingCollection(sequences)
        self.head = nn.Linear(64, 1)

    def forward(self, ids):
        pooled, rows = self.bags(ids), self.sequences(ids)
        parts = [*(pooled[name] for name in BAGS), *(rows[name].values().view(-1, 16) for name in SEQUENCES)]
        loss = (self.head(torch.cat(parts, 1)) - 1).square().mean()
        return loss, loss.detach()


def batches(share=slice(None)):
    from torchrec import KeyedJaggedTensor

    for step in range(3):
        ids = torch.randint(20, (6, 4, 2), generator=torch.Generator().manual_seed(step))[:, share]
        yield KeyedJaggedTensor([*BAGS, *SEQUENCES], ids.flatten(), lengths=torch.full((ids.numel() // 2,), 2))


def sharded(net, device, fused=torch.optim.SGD):
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    layouts = {
        "bags": {
            "user": sharding_plan.table_wise(rank=1),
            "item": sharding_plan.row_wise(),
            "query": sharding_plan.column_wise(ranks=[0, 1]),
            "country": sharding_plan.data_parallel(),
        },
        "sequences": {"history": sharding_plan.row_wise(), "basket": sharding_plan.table_wise(rank=0)},
    }
    plan = {}
    for name, layout in layouts.items():
        _apply_optimizer_in_backward(fused, getattr(net, name).parameters(), {"lr": 0.1})
        plan[name] = sharding_plan.construct_module_sharding_plan(getattr(net, name), layout, device_type="cuda")
    return DistributedModelParallel(net, device=device, plan=ShardingPlan(plan))


def pieces(model, whole):
    """Each tensor that the rank holds, and the same rows and columns of the unsharded model."""
    for name, tensor in model.state_dict().items():
        if not hasattr(tensor, "local_shards"):
            yield tensor, whole.get_parameter(name).detach()
            continue
        for shard in tensor.local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            yield shard.tensor, whole.get_parameter(name).detach()[row : row + rows, column : column + columns]


def unfused(model):
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    return torch.optim.SGD(dict(in_backward_optimizer_filter(model.named_parameters())).values(), 0.1)


def train(model, optimizer, data):
    for ids in data:
        optimizer.zero_grad()
        model(ids)[0].backward()
        optimizer.step()


def test_sharded_tables(rank, device, tmp_path):
    from torchrec.distributed import TrainPipelineSparseDist

    start, share = Ranker(), slice(rank, None, 2)
    end = copy.deepcopy(start)
    train(end, torch.optim.SGD(end.parameters(), 0.1), batches())
    for pipelined in (False, True):
        model = sharded(Ranker(), device)
        for own, given in pieces(model, start):
            own.detach().copy_(given)
        optimizer = unfused(model)
        if pipelined:
            pipeline, data = TrainPipelineSparseDist(model, optimizer, device), batches(share)
            rig.assert_placement([pipeline.progress(data) for _ in range(3)], device)
        else:
            train(model, optimizer, (ids.to(device) for ids in batches(share)))
        held, expected = zip(*pieces(model, end), strict=True)
        rig.assert_placement(held, device)
        torch.testing.assert_close(held, expected, check_device=False)

    with rig.watch(out=tmp_path / "out") as watch:
        model = sharded(Ranker(), device)
        train(model, unfused(model), (ids.to(device) for ids in batches(share)))
    assert watch.report.verdict == "pass", str(watch.report)
    assert watch.report.checks["reduction"].skipped == []

    with pytest.raises(RuntimeError, match=r"same device|type cpu|CUDA|GPU"):
        sharded(Ranker(), device)(next(batches(share)))
    if rig.virtual.is_active():
        with pytest.raises(NotEmulated, match=r"fused optimizer ADAM.*SGD, Adagrad"):
            sharded(Ranker(), device, torch.optim.Adam)
        ones = torch.ones(1, dtype=torch.int64, device=device)
        with pytest.raises(NotEmulated, match=r"no CPU kernel.*gloo"):  # variable batch sizes need it
            torch.ops.fbgemm.keyed_jagged_index_select_dim1(ones, ones, ones, ones, 1)
