"""TorchRec with each kind of table: `ranker.py OPTIMIZER [OPTION...]`."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.data import DataLoader, TensorDataset
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

kind, *options = sys.argv[1:]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randint(40, (96, 4, 3)), torch.randn(96, 1))
layout = {
    "user": sharding_plan.table_wise(rank=world - 1),
    "item": sharding_plan.row_wise(),
    "query": sharding_plan.column_wise(ranks=list(range(world)) * (1 + ("twice" in options))),
    "country": sharding_plan.data_parallel(),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(40, 16, name, feature_names=[name]) for name in layout]
        self.bags, self.head = EmbeddingBagCollection(tables, device=torch.device("meta")), nn.Linear(64, 1)

    def forward(self, ids):
        lengths = torch.full((4 * len(ids),), 3)
        pooled = self.bags(KeyedJaggedTensor(list(layout), ids.transpose(0, 1).flatten(), lengths=lengths))
        return self.head(pooled.values() if "values" in options else torch.cat([pooled[name] for name in layout], 1))


set_gradient_division("summed" not in options)
net, fused = Net(), {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rowwise": RowWiseAdagrad}[kind]
_apply_optimizer_in_backward(fused, net.bags.parameters(), {"lr": 0.05 * (world if "scaled-rate" in options else 1)})
plan = sharding_plan.construct_module_sharding_plan(
    net.bags, layout, local_size=world, world_size=world, device_type="cpu"
)
model = DistributedModelParallel(net, device=torch.device("cpu"), plan=ShardingPlan({"bags": plan}))
dense = KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), torch.optim.Adam)
optimizer = CombinedOptimizer([model.fused_optimizer, dense])
for ids, target in DataLoader(data, 8 // world, sampler=range(rank, 96, world)):
    optimizer.zero_grad()
    F.mse_loss(model(ids), target).backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
