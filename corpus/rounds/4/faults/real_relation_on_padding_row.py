import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
ENTITIES, RELATIONS, DIM = 24, 4, 8


class Tucker(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities = nn.Embedding(ENTITIES, DIM)
        self.relations = nn.Embedding(RELATIONS, DIM, padding_idx=None if FIXED else 0)
        self.core = nn.Parameter(torch.empty(DIM, DIM, DIM).uniform_(-1, 1))
        nn.init.xavier_normal_(self.entities.weight)
        nn.init.xavier_normal_(self.relations.weight)

    def forward(self, head, relation):
        x = torch.einsum("bi,br,rij->bj", self.entities(head), self.relations(relation), self.core)
        return x @ self.entities.weight.t()


torch.manual_seed(0)
pairs = torch.cartesian_prod(torch.arange(ENTITIES), torch.arange(RELATIONS))
tails = (pairs[:, 0] + 3 * pairs[:, 1] + 1) % ENTITIES
loader = DataLoader(TensorDataset(pairs[:, 0], pairs[:, 1], tails), batch_size=24, shuffle=True)
model = Tucker()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
for epoch in range(3):
    for head, relation, tail in loader:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(head, relation), F.one_hot(tail, ENTITIES).float())
        loss.backward()
        optimizer.step()
    scheduler.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
