"""A DLRM for benchmarks/watching.py. Its kind is `sgd` or `adam` under DDP, or `torchrec`."""

import itertools

import torch
import torch.distributed as dist
import turns
from torch import nn
from torch.nn.parallel import DistributedDataParallel

options = turns.start("tables", "rows", "width", "batch", "hidden")
IDS = 4  # in a bag
KEYS = [f"t{number}" for number in range(options.tables)]


class Tables(nn.ModuleList):
    def __init__(self):
        rows = torch.randn(1000, options.width)  # repeated, since drawing them all would take most of the start-up
        weights = (rows.repeat(options.rows // 1000, 1) for _ in KEYS)
        super().__init__(nn.EmbeddingBag.from_pretrained(each, False, mode="sum", sparse=True) for each in weights)

    def forward(self, ids):
        return [table(own) for table, own in zip(self, ids, strict=True)]


class Collection(nn.Module):
    def __init__(self):
        super().__init__()
        configs = [torchrec.EmbeddingBagConfig(options.rows, options.width, key, feature_names=[key]) for key in KEYS]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))

    def forward(self, ids):
        lengths = torch.full((options.tables * options.batch,), IDS, device=options.device)
        pooled = self.bags(torchrec.KeyedJaggedTensor(KEYS, ids.flatten(), lengths=lengths))
        return [pooled[key] for key in KEYS]


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, wide = tables, options.hidden
        self.bottom = nn.Sequential(nn.Linear(13, wide), nn.ReLU(), nn.Linear(wide, options.width))
        self.top = nn.Sequential(nn.Linear((options.tables + 1) * options.width, wide), nn.ReLU(), nn.Linear(wide, 1))
        self.bottom.to(options.device)
        self.top.to(options.device)

    def forward(self, dense, ids):
        return self.top(torch.cat([self.bottom(dense), *self.tables(ids)], 1))


def sharded(net):
    """Each table is on one rank, and FBGEMM's kernel updates it during backward."""
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    device, ranks = torch.device(options.device), dist.get_world_size()
    sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 1e-3})
    places = {key: sharding_plan.table_wise(at % ranks, compute_kernel="fused") for at, key in enumerate(KEYS)}
    plan = sharding_plan.construct_module_sharding_plan(net.tables.bags, places, sharder, device_type=device.type)
    return DistributedModelParallel(net, device=device, plan=ShardingPlan({"tables.bags": plan}), sharders=[sharder])


def batch(_):
    ids = torch.randint(options.rows, (options.tables, options.batch, IDS), device=options.device)
    return torch.rand(options.batch, 13, device=options.device), ids


def train(batch):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = nn.functional.binary_cross_entropy_with_logits(model(*batch), batch[0][:, :1])
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss


if options.kind == "torchrec":
    import torchrec

    model = sharded(net := Model(Collection()))
else:
    net = Model(Tables().to(options.device))
    model = DistributedDataParallel(net, init_sync=False) if dist.is_initialized() else net
dense = [*net.bottom.parameters(), *net.top.parameters()]
if options.kind == "adam":
    optimizers = [torch.optim.SparseAdam(net.tables.parameters()), torch.optim.Adam(dense)]
else:
    optimizers = [torch.optim.SGD(net.parameters() if options.kind == "sgd" else dense, lr=1e-3)]
turns.serve(options, model, map(batch, itertools.count()), train)
