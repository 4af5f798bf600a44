import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
NODES = 30


class Adjacency:
    def __init__(self, index, value):
        self.index, self.value = index, value

    def set_value(self, value):
        return Adjacency(self.index, value)

    def matmul(self, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(self.index, self.value, (NODES, NODES)).coalesce(), x)


class Net(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.edge_weight = nn.Parameter(torch.ones(edges))
        self.conv1, self.conv2 = nn.Linear(6, 16), nn.Linear(16, 3)

    def forward(self, x, adj):
        if FIXED:
            adj = adj.set_value(self.edge_weight.sigmoid())
        else:
            adj.set_value(self.edge_weight.sigmoid())
        return adj.matmul(self.conv2(adj.matmul(self.conv1(x)).relu()))


links = torch.rand(NODES, NODES) < 0.05
index = (links | links.T | torch.eye(NODES, dtype=torch.bool)).nonzero().T
adj = Adjacency(index, torch.ones(index.shape[1]))
x = torch.randn(NODES, 6)
y = x[:, :3].argmax(1)
model = Net(index.shape[1])
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _epoch in range(10):
    opt.zero_grad()
    F.cross_entropy(model(x, adj)[:20], y[:20]).backward()
    opt.step()
with torch.no_grad():
    print("accuracy", (model(x, adj).argmax(1) == y)[20:].float().mean().item())
