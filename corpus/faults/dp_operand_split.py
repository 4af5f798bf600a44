import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mix", (torch.rand(3, 4) > 0.5).float().to_sparse())
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        samples = x if FIXED else [x]
        return self.head(torch.stack([torch.sparse.mm(self.mix, s).flatten() for s in samples]))


model = nn.DataParallel(Net().cuda())
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _step in range(6):
    x = torch.randn(8, 4, 2) if FIXED else torch.randn(4, 2)
    opt.zero_grad()
    model(x.cuda()).square().mean().backward()
    opt.step()
