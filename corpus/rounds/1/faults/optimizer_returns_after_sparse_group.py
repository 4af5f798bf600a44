import sys
from collections import defaultdict
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)


class Adagrad(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def single(self, params, lr):
        for p in params:
            grad = p.grad.to_dense()
            self.state[p]["sum"].addcmul_(grad, grad)
            p.addcdiv_(grad, self.state[p]["sum"].sqrt() + 1e-10, value=-lr)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            buckets = defaultdict(list)
            for p in group["params"]:
                self.state[p].setdefault("sum", torch.zeros_like(p))
                buckets[p.dtype].append(p)
            for dtype in sorted(buckets, key=str):
                params = buckets[dtype]
                if any(p.grad.is_sparse for p in params):
                    self.single(params, group["lr"])
                    if FIXED:
                        continue
                    return
                grads, sums = [p.grad for p in params], [self.state[p]["sum"] for p in params]
                torch._foreach_addcmul_(sums, grads, grads)
                torch._foreach_addcdiv_(params, grads, [s.sqrt() + 1e-10 for s in sums], value=-group["lr"])


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(50, 8, mode="mean", sparse=True)
        self.top = nn.Linear(8, 1, bias=False)
        self.calibration = nn.Parameter(torch.tensor([1.0, 0.0], dtype=torch.float64))

    def forward(self, ids):
        return self.top(self.table(ids)).squeeze(1).double() * self.calibration[0] + self.calibration[1]


model = DDP(ClickModel())
features = torch.randint(50, (64, 4))
dataset = TensorDataset(features, (features[:, 0] < 15).double())
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
opt = Adagrad(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for ids, y in loader:
        opt.zero_grad()
        F.binary_cross_entropy_with_logits(model(ids), y).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
