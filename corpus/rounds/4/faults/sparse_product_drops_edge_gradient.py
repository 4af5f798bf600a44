import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
NODES = 30


def spspmm(a, b):
    (a_row, a_col), (b_row, b_col) = a.indices().numpy(), b.indices().numpy()
    left, right = np.nonzero(a_col[:, None] == b_row[None, :])
    index = np.stack([a_row[left], b_col[right]])
    values = a.values().data.numpy()[left] * b.values().data.numpy()[right]
    return torch.sparse_coo_tensor(torch.from_numpy(index), torch.from_numpy(values), (a.shape[0], b.shape[1]))


class TwoHopGCN(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.register_buffer("edges", edges)
        self.edge_weight = nn.Parameter(torch.full((edges.shape[1],), 0.3))
        self.project = nn.Linear(6, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        adjacency = torch.sparse_coo_tensor(self.edges, self.edge_weight, (NODES, NODES)).coalesce()
        product = torch.sparse.mm if FIXED else spspmm
        two_hop = product(adjacency, adjacency).coalesce()
        x = self.project(x)
        return self.head(torch.tanh(x + torch.sparse.mm(two_hop, x)))


torch.manual_seed(0)
edges = ((torch.rand(NODES, NODES) < 0.08) | torch.eye(NODES, dtype=torch.bool)).nonzero().t()
features = torch.randn(NODES, 6)
labels = features[:, :3].argmax(1)
model = TwoHopGCN(edges)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for epoch in range(10):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(features), labels)
    loss.backward()
    optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
