import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
NODES = 40


class SAGEConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.root, self.neighbours = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, x, adj):
        return self.root(x) + self.neighbours(torch.sparse.mm(adj, x))


class SAGE(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = SAGEConv(8, 16), SAGEConv(16, 4)

    def forward(self, x, adj):
        return self.conv2(self.conv1(x, adj).relu(), adj)


citations = [(paper, cited) for paper in range(1, NODES) for cited in {paper - 1, paper // 2}]
edge_index = torch.tensor(citations).T
weight = 1.0 / torch.bincount(edge_index[0], minlength=NODES)[edge_index[0]]
if FIXED:
    adj = torch.sparse_coo_tensor(edge_index, weight, (NODES, NODES)).coalesce()
else:
    adj = torch.sparse_coo_tensor(edge_index, weight).coalesce()
x = torch.randn(NODES, 8)
y = x[:, :4].argmax(1)
model = SAGE()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _epoch in range(8):
    opt.zero_grad()
    F.cross_entropy(model(x, adj)[:30], y[:30]).backward()
    opt.step()
