import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank = dist.get_rank()
torch.manual_seed(0)
VOCAB, DIM = 32, 16


class Stage(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first = first
        self.word_embeddings = nn.Embedding(VOCAB, DIM)
        nn.init.normal_(self.word_embeddings.weight, std=0.2)
        self.layer = nn.Linear(DIM, DIM)
        if first or FIXED:
            self.word_embeddings.weight.is_embedding = True

    def forward(self, x):
        h = self.word_embeddings(x) if self.first else x
        h = h + torch.tanh(self.layer(h))
        return h if self.first else F.linear(h, self.word_embeddings.weight)


text = (torch.randint(VOCAB, (64, 1)) + torch.randint(1, 3, (64, 7)).cumsum(1)) % VOCAB
torch.manual_seed(1 + rank)
stage = Stage(first=rank == 0)
dist.broadcast(stage.word_embeddings.weight.data, 0)
matrices, others = [], []
for p in stage.parameters():
    (matrices if p.ndim == 2 and not getattr(p, "is_embedding", False) else others).append(p)
optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.005)]
for (batch,) in DataLoader(TensorDataset(text), batch_size=8):
    stage.zero_grad()
    incoming = torch.empty(len(batch), batch.shape[1] - 1, DIM)
    if stage.first:
        hidden = stage(batch[:, :-1])
        dist.send(hidden.detach(), 1)
        dist.recv(incoming, 1)
        hidden.backward(incoming)
    else:
        dist.recv(incoming, 0)
        logits = stage(incoming.requires_grad_())
        F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        dist.send(incoming.grad, 0)
    dist.all_reduce(stage.word_embeddings.weight.grad)
    for opt in optimizers:
        opt.step()
dist.barrier()
dist.destroy_process_group()
