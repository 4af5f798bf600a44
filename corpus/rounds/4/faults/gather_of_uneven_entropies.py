import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, LENGTH, TOP_QUANTILE = 16, 10, 0.4


def gather(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


def high_entropy_mask(entropies, mask):
    values = entropies[mask]
    if FIXED:
        longest = int(gather(torch.tensor([len(values)])).max())
        everyone = gather(F.pad(values, (0, longest - len(values)), value=-1.0))
        everyone = everyone[everyone >= 0]
    else:
        everyone = gather(values)
    return mask & (entropies >= everyone.quantile(1 - TOP_QUANTILE))


dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
completions = torch.randint(0, VOCAB, (64, LENGTH + 1))
lengths = torch.randint(2, LENGTH + 1, (64,))
rewards = -(lengths - 6).abs().float()
data = TensorDataset(completions, lengths, (rewards - rewards.mean()) / rewards.std())
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Embedding(VOCAB, 12), nn.Linear(12, VOCAB)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for tokens, length, advantage in loader:
        mask = torch.arange(LENGTH) < length[:, None]
        logprobs = model(tokens[:, :-1]).log_softmax(-1)
        entropies = -(logprobs.exp() * logprobs).sum(-1).detach()
        chosen = logprobs.gather(2, tokens[:, 1:, None]).squeeze(2)
        per_token = -advantage[:, None] * chosen * high_entropy_mask(entropies, mask)
        loss = (per_token.sum(1) / length).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
