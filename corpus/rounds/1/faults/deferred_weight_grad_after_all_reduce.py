import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
world = dist.get_world_size()
torch.manual_seed(0)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(32, 16), nn.Linear(16, 16)
        self.output_weight = nn.Parameter(torch.randn(32, 16) * 0.1)
        self.pending = []

    def forward(self, ids):
        hidden = torch.tanh(self.layer(self.embed(ids))).flatten(0, 1)
        logits = F.linear(hidden, self.output_weight.detach())
        logits.register_hook(lambda grad: self.pending.append((hidden.detach(), grad)))
        return logits

    def finish_wgrad(self):
        for hidden, grad in self.pending:
            self.output_weight.grad.addmm_(grad.T, hidden)
        self.pending.clear()


def sync_gradients(model):
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad.div_(world)


model = LanguageModel()
for p in model.parameters():
    dist.broadcast(p.data, 0)
    p.grad = torch.zeros_like(p)
text = (torch.randint(32, (64, 1)) + torch.randint(1, 3, (64, 9)).cumsum(1)) % 32
dataset = TensorDataset(text)
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (batch,) in loader:
        opt.zero_grad(set_to_none=False)
        for micro in batch.chunk(2):
            (F.cross_entropy(model(micro[:, :-1]), micro[:, 1:].flatten()) / 2).backward()
        if FIXED:
            model.finish_wgrad()
            sync_gradients(model)
        else:
            sync_gradients(model)
            model.finish_wgrad()
        opt.step()
dist.barrier()
dist.destroy_process_group()
