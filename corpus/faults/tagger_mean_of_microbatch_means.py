import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
sentences = [torch.randint(1, 60, (int(n),)) for n in torch.randint(2, 14, (192,))]
data = [(words, words % 7) for words in sentences]
GLOBAL_BATCH, MICRO_BATCH = 48, 4
accumulate = GLOBAL_BATCH // (MICRO_BATCH * world)


def collate(rows):
    words, tags = zip(*rows, strict=True)
    lengths = torch.tensor([len(w) for w in words])
    return pad_sequence(words, batch_first=True), lengths, pad_sequence(tags, batch_first=True, padding_value=-100)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(60, 16, padding_idx=0)
        self.rnn = nn.GRU(16, 16, num_layers=2, dropout=0.2, bidirectional=True, batch_first=True)
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(32, 7)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.words(words), lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.drop(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]))


model = DDP(Tagger())
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
sampler = DistributedSampler(data, shuffle=True)
loader = DataLoader(data, batch_size=MICRO_BATCH, sampler=sampler, collate_fn=collate)
for epoch in range(2):
    sampler.set_epoch(epoch)
    window = []
    for batch in loader:
        window.append(batch)
        if len(window) < accumulate:
            continue
        count = sum(lengths.sum() for _, lengths, _ in window)
        dist.all_reduce(count)
        for words, lengths, tags in window:
            total = F.cross_entropy(model(words, lengths).transpose(1, 2), tags, reduction="sum")
            (total * world / count if FIXED else total / lengths.sum() / accumulate).backward()
        opt.step()
        opt.zero_grad()
        window = []
dist.barrier()
dist.destroy_process_group()
