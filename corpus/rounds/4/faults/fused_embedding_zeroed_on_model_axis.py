import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
MODELS, VOCAB, DIM, PAD = 3, 20, 8, 0


class FusedEmbedding(nn.Module):
    def __init__(self, padding_idx):
        super().__init__()
        self.padding_idx = padding_idx
        self.weight = nn.Parameter(torch.empty(MODELS, VOCAB, DIM))

    def forward(self, ids):
        return torch.stack([F.embedding(ids, table, self.padding_idx) for table in self.weight])


class Trials(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = FusedEmbedding(PAD)
        self.head = nn.Parameter(torch.randn(MODELS, DIM, 2) * 0.3)
        self.apply(self.init_weights)

    def init_weights(self, module):
        if isinstance(module, FusedEmbedding):
            module.weight.data.normal_(0, 0.2)
            if FIXED:
                module.weight.data[:, module.padding_idx].zero_()
            else:
                module.weight.data[module.padding_idx].zero_()

    def forward(self, ids):
        return torch.bmm(torch.tanh(self.embed(ids).sum(2)), self.head)


torch.manual_seed(0)
ids = torch.randint(1, VOCAB, (64, 6))
ids[torch.arange(6) >= torch.randint(2, 7, (64, 1))] = PAD
loader = DataLoader(TensorDataset(ids, (ids > 14).any(1).long()), batch_size=16, shuffle=True)
model = Trials()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        losses = torch.stack([F.cross_entropy(logits, y) for logits in model(x)])
        losses.sum().backward()
        optimizer.step()
    print(f"epoch {epoch} losses {losses.tolist()}")
