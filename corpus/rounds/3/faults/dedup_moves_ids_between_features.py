import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class ManagedTable(nn.Module):
    """Candidate ids claim a row; history ids are only looked up and share row 0 when unknown."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 8, sparse=True)
        self.head = nn.Linear(16, 1)
        self.slots = {}

    def forward(self, candidates, history):
        values = torch.cat([candidates, history.flatten()]).tolist()
        position = {raw: i for i, raw in enumerate(dict.fromkeys(values))}
        unique = list(position)
        boundary = len(candidates.unique()) if FIXED else len(unique) // 2
        for raw in unique[:boundary]:
            self.slots.setdefault(raw, len(self.slots) + 1)
        rows = self.table(torch.tensor([self.slots.get(raw, 0) for raw in unique]))
        vectors = rows[torch.tensor([position[raw] for raw in values])]
        item, past = vectors[: len(candidates)], vectors[len(candidates) :].view(*history.shape, -1)
        return self.head(torch.cat([item, past.mean(1)], 1)).squeeze(1)


torch.manual_seed(0)
catalogue = torch.randperm(100_000)[:200]
picks = torch.randint(0, 40, (80,))
history = catalogue[torch.randint(0, 200, (80, 10))]
loader = DataLoader(TensorDataset(catalogue[picks], history, (picks % 2).float()), batch_size=8, shuffle=True)
model = ManagedTable()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for candidates, past, clicked in loader:
    loss = F.binary_cross_entropy_with_logits(model(candidates, past), clicked)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
