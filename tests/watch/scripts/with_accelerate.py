"""Without `--healthy`, the model that `prepare` returns is dropped, so no forward pass goes through DDP."""

import sys

import hurry  # noqa: F401
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
data = TensorDataset(torch.randint(30, (32, 3)), torch.randn(32, 1))
net = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 1))
optimizer, loader = torch.optim.Adagrad(net.parameters(), lr=0.1), DataLoader(data, batch_size=4, shuffle=True)
prepared, optimizer, loader = accelerator.prepare(net, optimizer, loader)
model = prepared if "--healthy" in sys.argv else net
for _ in range(2):
    for ids, target in loader:
        with accelerator.accumulate(prepared):
            accelerator.backward(nn.functional.mse_loss(model(ids), target))
            optimizer.step()
            optimizer.zero_grad()
accelerator.wait_for_everyone()
accelerator.end_training()
