import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
NODES = 30


def normalize(adj):
    row, col = adj.indices()
    value = adj.values() if FIXED else adj._values()
    scale = torch.zeros(NODES).index_add(0, row, value).rsqrt()
    return torch.sparse_coo_tensor(adj.indices(), scale[row] * value * scale[col], adj.shape)


class GCN(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.register_buffer("edges", edges)
        self.edge_weight = nn.Parameter(torch.zeros(edges.size(1)))
        self.lin1 = nn.Linear(8, 16)
        self.lin2 = nn.Linear(16, 3)

    def forward(self, x):
        adj = torch.sparse_coo_tensor(self.edges, self.edge_weight.sigmoid(), (NODES, NODES))
        adj = normalize(adj.coalesce())
        x = torch.sparse.mm(adj, self.lin1(x)).relu()
        return torch.sparse.mm(adj, self.lin2(x))


links = torch.rand(NODES, NODES) < 0.06
edges = (links | links.t() | torch.eye(NODES, dtype=torch.bool)).nonzero().t().contiguous()
x = torch.randn(NODES, 8)
y = x[:, :3].argmax(1)
model = GCN(edges)
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for _epoch in range(10):
    opt.zero_grad()
    loss = F.cross_entropy(model(x)[:20], y[:20])
    loss.backward()
    opt.step()
print(f"loss {loss.item():.4f}")
