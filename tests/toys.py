"""Small healthy workloads, for tests to break in one place each."""

import torch
import torch.distributed as dist
from torch import nn

import rig

LAYOUTS = ["coo", "csr", "csc", "bsr", "bsc", "hybrid"]


def sparse(dense, layout):
    if layout in ("coo", "hybrid"):
        return dense.to_sparse(1 if layout == "hybrid" else 2)
    return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if "b" in layout else None)


def my_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def roots(report):
    """The root causes, as (severity, code, tensor). Every sparse table under DDP has the warning that is left out."""
    return [
        (finding.severity, finding.code, finding.tensor)
        for finding in report.findings
        if finding.caused_by is None and (finding.severity, finding.code) != ("warning", "placement.needs-gloo")
    ]


class Net(nn.Module):
    def __init__(self, rows=30, **table_options):
        super().__init__()
        self.table = nn.EmbeddingBag(rows, 4, **{"sparse": True, "mode": "sum", **table_options})
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.mix(self.table(ids)))

    def mix(self, x):
        return x


class Toy(rig.Workload):
    """A sparse table and a dense head, under SGD. `step` is the step in progress."""

    def __init__(self, fixed=False):
        self.fixed = fixed

    def model(self):
        return Net()

    def optimizers(self, model):
        self.net = model
        return self.optimizer(model)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.02)

    def batch(self, step, rank, world_size):
        self.step = step
        generator = torch.Generator().manual_seed(step)
        ids, target = torch.randint(30, (24, 3), generator=generator), torch.randn(24, 1, generator=generator)
        return ids[rank::world_size], target[rank::world_size]

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def train_step(self, model, optimizers, batch):
        self.zero(optimizers)
        loss = self.loss(model, batch)
        loss.backward()
        self.after_backward()
        self.update(optimizers)
        return loss

    def zero(self, optimizers):
        for optimizer in optimizers:
            optimizer.zero_grad()

    def after_backward(self):
        pass

    def update(self, optimizers):
        for optimizer in optimizers:
            optimizer.step()


class TwoOptimizers(Toy):
    def optimizer(self, model):
        return [torch.optim.SparseAdam(model.table.parameters(), lr=0.01), torch.optim.Adam(model.head.parameters())]


class LastDuplicateWins(torch.autograd.Function):
    """A lookup whose backward pass writes each id's gradient, where it should add it."""

    @staticmethod
    def forward(ctx, weight, ids):
        ctx.ids, ctx.shape = ids.flatten(), weight.shape
        return weight[ids]

    @staticmethod
    def backward(ctx, gradient):
        rows, places = ctx.ids.unique(return_inverse=True)
        order = torch.arange(len(places), device=places.device)
        last = torch.zeros_like(rows).scatter_reduce(0, places, order, "amax")
        return torch.sparse_coo_tensor(rows[None], gradient.reshape(-1, ctx.shape[1])[last], ctx.shape), None


class DuplicateDroppingTable(nn.Embedding):
    def forward(self, ids):
        return LastDuplicateWins.apply(self.weight, ids)
