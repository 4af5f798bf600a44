import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class DeepFM(nn.Module):
    def __init__(self, fields, dim=8):
        super().__init__()
        self.embedding = nn.Embedding(int(fields.sum()) + (0 if FIXED else 1), dim)
        nn.init.xavier_uniform_(self.embedding.weight)
        self.register_buffer("offsets", fields.cumsum(0) - fields)
        self.mlp = nn.Sequential(nn.Linear(len(fields) * dim, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, x):
        vectors = self.embedding(x + self.offsets)
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        return pairs + self.mlp(vectors.flatten(1)).squeeze(1)


features = torch.stack([torch.randint(n, (192,)) for n in (2, 6, 4, 9)], 1)
clicks = ((features[:, 0] == 1) ^ (features[:, 1] < 2)).float()
fields = features.max(0).values + (1 if FIXED else 0)
loader = DataLoader(TensorDataset(features, clicks), batch_size=32, shuffle=True)
model = DeepFM(fields)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(2):
    for x, y in loader:
        opt.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(x), y)
        loss.backward()
        opt.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
