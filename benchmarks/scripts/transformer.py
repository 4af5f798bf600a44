"""A causal language model for benchmarks/watching.py, trained with AdamW. Its kind is `ddp` or `fsdp2`."""

import itertools

import torch
import torch.distributed as dist
import turns
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

options = turns.start("layers", "width", "vocabulary", "batch", "length")
WIDTH, HEAD = options.width, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(options.vocabulary, WIDTH), nn.Embedding(options.length, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(options.layers)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, options.vocabulary, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


def batches():
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from DataLoader(text, options.batch, sampler=sampler)


def train(batch):
    batch = batch.to(options.device)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    return loss


text = torch.utils.data.Subset(torch.randint(options.vocabulary, (8192, options.length + 1)), range(8192))
sampler, model = DistributedSampler(text), Model().to(options.device)
if options.kind == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(torch.device(options.device).type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)
turns.serve(options, model, batches(), train)
