import random
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rng = random.Random(3)
TOPICS = {"weather": ["rain", "sun", "wind"], "music": ["play", "song", "band"], "alarm": ["wake", "clock", "ring"]}
corpus = []
for _ in range(96):
    topic = rng.choice(list(TOPICS))
    corpus.append(([*rng.choices(TOPICS[topic], k=3), rng.choice(["please", "now"])], topic))


class Tensorizer:
    def __init__(self, rows):
        self.words, self.labels = {}, {}
        for words, label in rows:
            self.labels.setdefault(label, len(self.labels))
            for word in words:
                self.words.setdefault(word, len(self.words))

    def __call__(self, rows):
        ids = [[self.words[word] for word in words] for words, _ in rows]
        return torch.tensor(ids), torch.tensor([self.labels[label] for _, label in rows])


class DocModel(nn.Module):
    def __init__(self, words, labels):
        super().__init__()
        self.embed = nn.EmbeddingBag(words, 12)
        self.head = nn.Linear(12, labels)

    def forward(self, ids):
        return self.head(self.embed(ids))


train_rows = corpus[rank::world]
tensorizer = Tensorizer(corpus if FIXED else train_rows)
order = torch.Generator().manual_seed(10 + rank)
loader = DataLoader(train_rows, batch_size=8, shuffle=True, generator=order, collate_fn=tensorizer)
model = DDP(DocModel(len(tensorizer.words), len(tensorizer.labels)))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for _epoch in range(2):
    for ids, labels in loader:
        opt.zero_grad()
        F.cross_entropy(model(ids), labels).backward()
        opt.step()
dist.barrier()
dist.destroy_process_group()
