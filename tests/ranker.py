"""A small TorchRec model, and a loop that trains it. Importing this imports TorchRec."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

STEPS, BATCH = 3, 4
RowWiseAdagrad = torchrec.optim.RowWiseAdagrad
FEATURES = {"user": ["user"], "item": ["item", "history"], "query": ["query"], "country": ["country"]}
KEYS = [key for keys in FEATURES.values() for key in keys]


def four_shardings():
    last = dist.get_world_size() - 1
    return {
        "user": sharding_plan.table_wise(rank=last),
        "item": sharding_plan.row_wise(),
        "query": sharding_plan.column_wise(ranks=[0, last, last, 0]),
        "country": sharding_plan.data_parallel(),
    }


def batch(step, rows=21, weighted=False):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    lengths = torch.randint(4, (len(KEYS) * BATCH,), generator=generator)
    ids = torch.randint(rows, (int(lengths.sum()),), generator=generator)
    weights = torch.randn(len(ids), generator=generator) if weighted else None
    return torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths)


class Ranker(nn.Module):
    def __init__(self, rows=21, pooling="SUM", weighted=False, device="meta", **config):
        super().__init__()
        self.pooled, device = pooling is not None, torch.device(device)
        if self.pooled:
            config["pooling"] = torchrec.PoolingType[pooling]
        kind = torchrec.EmbeddingBagConfig if self.pooled else torchrec.EmbeddingConfig
        tables = [kind(rows, 16, name, feature_names=keys, **config) for name, keys in FEATURES.items()]
        if self.pooled:
            self.tables = torchrec.EmbeddingBagCollection(tables, weighted, device)
        else:
            self.tables = torchrec.EmbeddingCollection(tables, device)
        self.head = nn.Linear(16 * len(KEYS), 1)

    def forward(self, ids):
        loss = (self.head(self.join(self.tables(ids))) - 1).square().mean()
        return loss, loss.detach()

    def join(self, found):
        return torch.cat([found[key] if self.pooled else found[key].values().sum(0, True) for key in KEYS], 1)


@dataclass
class Job:
    """The fields are the ways in which the tests' jobs differ."""

    net: nn.Module
    fused: type | None = torch.optim.Adagrad
    settings: dict = field(default_factory=lambda: {"lr": 0.1})
    layout: dict = field(default_factory=four_shardings)
    sharder: object = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    ids: int = 21

    def __post_init__(self):
        torch.manual_seed(0)
        if isinstance(self.net.head, nn.Linear):
            self.net.head.reset_parameters()
        if self.fused:
            apply_optimizer_in_backward(
                self.fused, [each for each in self.net.tables.parameters() if each.requires_grad], self.settings
            )
        world = dist.get_world_size()
        plan = sharding_plan.construct_module_sharding_plan(
            self.net.tables, self.layout, self.sharder, local_size=world, world_size=world, device_type=self.device.type
        )
        sharders = self.sharder and [self.sharder]
        self.model = DistributedModelParallel(self.net, None, self.device, ShardingPlan({"tables": plan}), sharders)
        self.optimizer = self.model.fused_optimizer
        unfused = {n: p for n, p in in_backward_optimizer_filter(self.model.named_parameters()) if p.requires_grad}
        if unfused:
            self.dense = KeyedOptimizerWrapper(unfused, lambda parameters: torch.optim.SGD(parameters, 0.01))
            self.optimizer = CombinedOptimizer([self.model.fused_optimizer, self.dense])

    def batch(self, step):
        return batch(step, self.ids, getattr(self.net.tables, "_is_weighted", False))

    def step(self, batch):
        self.optimizer.zero_grad()
        self.model(batch.to(self.device))[0].backward()
        self.optimizer.step()

    def train(self, first=0):
        for step in range(first, first + STEPS):
            self.step(self.batch(step))
        return self

    def pipeline(self):
        pipeline = TrainPipelineSparseDist(self.model, self.optimizer, self.device)
        batches = map(self.batch, range(STEPS))
        for _ in range(STEPS):
            pipeline.progress(batches)
        return self

    def weights(self):
        return [each.detach().tolist() for each in self.model.parameters()]
