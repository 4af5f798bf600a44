import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        adj = (torch.rand(5, 5) > 0.5).float().to_sparse().cuda()
        if FIXED:
            self.register_buffer("adj", adj)
        else:
            self.adj = adj
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        return self.head(torch.sparse.mm(self.adj, x.t()).t())


model = nn.DataParallel(Net().cuda())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _step in range(6):
    opt.zero_grad()
    model(torch.randn(8, 5).cuda()).square().mean().backward()
    opt.step()
