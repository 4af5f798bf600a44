import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
DENSITY, PRUNE_RATE = 0.3, 0.2


class SparseLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("mask", (torch.rand(outputs, inputs) < DENSITY).float())
        self.apply_mask()

    @torch.no_grad()
    def apply_mask(self):
        self.weight.mul_(self.mask)

    @torch.no_grad()
    def rewire(self, momentum):
        mask = self.mask.view(-1)
        count = int(PRUNE_RATE * mask.sum())
        magnitude = self.weight.abs().view(-1).masked_fill(mask == 0, float("inf"))
        mask[magnitude.argsort()[:count]] = 0
        self.apply_mask()
        order = (momentum.abs().view(-1) * (mask == 0)).argsort()
        if FIXED:
            order = order[mask[order] == 0]
        mask[order[:count]] = 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = SparseLinear(16, 24)
        self.out = nn.Linear(24, 3)

    def forward(self, x):
        return self.out(torch.tanh(self.hidden(x)))


torch.manual_seed(0)
features = torch.randn(48, 16)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=16, shuffle=True)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for epoch in range(4):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        model.hidden.apply_mask()
    model.hidden.rewire(optimizer.state[model.hidden.weight]["momentum_buffer"])
    print(f"epoch {epoch} loss {loss.item():.4f}")
