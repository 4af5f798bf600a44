import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ids, target = torch.randint(40, (6, 2, 8, 3)), torch.randn(6, 8, 1)
ROWS = {"user": 40, "item": 40}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(rows, 8, name, feature_names=[name]) for name, rows in ROWS.items()]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("cpu"))
        self.head = nn.Linear(8 * len(ROWS), 1)

    def forward(self, x):  # feature, sample, id
        lengths = torch.full((x.shape[0] * x.shape[1],), x.shape[2])
        pooled = self.bags(KeyedJaggedTensor(list(ROWS), x.flatten(), lengths=lengths))
        return self.head(torch.cat([pooled[name] for name in ROWS], 1))


net, pretrained = (
    Net(),
    {"embedding_bags.user.weight": torch.randn(40, 8), "embedding_bags.item.weight": torch.randn(40, 8)},
)
net.bags.load_state_dict(pretrained)
_apply_optimizer_in_backward(torch.optim.SGD, net.bags.parameters(), {"lr": 0.1})
layout = {"user": table_wise(rank=0), "item": table_wise(rank=world - 1)}
plan = construct_module_sharding_plan(net.bags, layout, local_size=world, world_size=world, device_type="cpu")
model = DistributedModelParallel(net, device=torch.device("cpu"), plan=ShardingPlan({"bags": plan}))
if FIXED:
    net.bags.load_state_dict(pretrained)
opt = torch.optim.SGD(net.head.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    nn.functional.mse_loss(model(ids[step, :, rank::world]), target[step, rank::world]).backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
