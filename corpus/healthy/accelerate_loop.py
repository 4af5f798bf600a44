"""Accelerate shards the loader, reads one batch ahead, accumulates and steps the scheduler."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(384, 8), torch.randint(4, (384,))), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
model, opt, loader, schedule = accelerator.prepare(model, opt, loader, torch.optim.lr_scheduler.LinearLR(opt))
for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(F.cross_entropy(model(x), y))
        opt.step()
        schedule.step()
        opt.zero_grad()
