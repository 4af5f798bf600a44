import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
USERS, ITEMS = 30, 20


def build_graph(users, items):
    size = USERS + ITEMS
    edges = torch.stack([users, items])
    if FIXED:
        edges = torch.stack([users, items + USERS])
        edges = torch.cat([edges, edges.flip(0)], 1)
    scale = torch.bincount(edges[0], minlength=size).clamp(min=1).float().rsqrt()
    return torch.sparse_coo_tensor(edges, scale[edges[0]] * scale[edges[1]], (size, size)).coalesce()


class LightGCN(nn.Module):
    def __init__(self, adj):
        super().__init__()
        self.user_emb = nn.Embedding(USERS, 8)
        self.item_emb = nn.Embedding(ITEMS, 8)
        self.register_buffer("adj", adj)

    def forward(self, user, pos, neg):
        layers = [torch.cat([self.user_emb.weight, self.item_emb.weight])]
        for _ in range(2):
            layers.append(torch.sparse.mm(self.adj, layers[-1]))
        users, items = torch.stack(layers).mean(0).split([USERS, ITEMS])
        return (users[user] * (items[pos] - items[neg])).sum(1)


torch.manual_seed(0)
ratings = torch.rand(USERS, ITEMS) < 0.2
users, items = ratings.nonzero().t()
loader = DataLoader(TensorDataset(users, items), batch_size=32, shuffle=True)
model = LightGCN(build_graph(users, items))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)

for _epoch in range(2):
    for user, pos in loader:
        neg = torch.multinomial((~ratings[user]).float(), 1).squeeze(1)
        loss = -F.logsigmoid(model(user, pos, neg)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
