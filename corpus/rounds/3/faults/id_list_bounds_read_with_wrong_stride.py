import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class EmbedDnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([nn.Embedding(20, 4), nn.Embedding(30, 4)])
        self.layers = nn.Sequential(nn.Linear(3 + 8, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, dense, ids, bounds):
        column = 0
        for table in self.tables:
            first, last = bounds[0, column], bounds[0, column + 1]
            dense = torch.cat([dense, table(ids[:, first : last + 1]).mean(1)], 1)
            column += 2 if FIXED else 1
        return self.layers(dense).squeeze(1)


torch.manual_seed(0)
dense = torch.randn(80, 3)
categories = torch.randint(0, 20, (80, 3))
products = torch.randint(0, 30, (80, 4))
reward = dense[:, 0] + torch.randn(20)[categories].mean(1) + torch.randn(30)[products].mean(1)
bounds = torch.tensor([0, 2, 3, 6]).repeat(80, 1)
dataset = TensorDataset(dense, torch.cat([categories, products], 1), bounds, reward)
loader = DataLoader(dataset, batch_size=16, shuffle=True)
model = EmbedDnn()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _epoch in range(2):
    for *features, y in loader:
        loss = F.mse_loss(model(*features), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
