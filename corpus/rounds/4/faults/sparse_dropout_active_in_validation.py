import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
USERS, ITEMS = 16, 16


class SparseDropout(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.keep = 1 - p

    def forward(self, matrix):
        if FIXED and not self.training:
            return matrix
        kept = torch.rand(matrix.values().shape) < self.keep
        return torch.sparse_coo_tensor(matrix.indices()[:, kept], matrix.values()[kept] / self.keep, matrix.shape)


class GraphRecommender(nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.adjacency = adjacency
        self.embed = nn.Embedding(USERS + ITEMS, 8)
        nn.init.normal_(self.embed.weight, std=0.5)
        self.dropout = SparseDropout(0.5)

    def forward(self, pairs):
        x = self.embed.weight
        x = x + torch.sparse.mm(self.dropout(self.adjacency), x)
        return (x[pairs[:, 0]] * x[pairs[:, 1]]).sum(1)


torch.manual_seed(0)
pairs = torch.cartesian_prod(torch.arange(USERS), USERS + torch.arange(ITEMS))[torch.randperm(USERS * ITEMS)]
liked = (pairs[:, 0] % 2 == pairs[:, 1] % 2).float()
edges = pairs[:192][liked[:192] == 1].t()
edges = torch.cat([edges, edges.flip(0)], 1)
degree = torch.bincount(edges[0], minlength=USERS + ITEMS).float()
adjacency = torch.sparse_coo_tensor(edges, (degree[edges[0]] * degree[edges[1]]).rsqrt(), (USERS + ITEMS,) * 2)
loader = DataLoader(TensorDataset(pairs[:192], liked[:192]), batch_size=96, shuffle=True)
model = GraphRecommender(adjacency.coalesce())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
for epoch in range(7):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(x), y).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        valid = F.binary_cross_entropy_with_logits(model(pairs[192:]), liked[192:]).item()
    scheduler.step(valid)
    print(f"epoch {epoch} valid {valid:.4f}")
