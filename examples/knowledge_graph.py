"""PyTorch Geometric's TransE, with sparse gradients.

python -m rig workload._target_=examples.knowledge_graph.Triples
python -m rig workload._target_=examples.knowledge_graph.WithItsOwnLoss     fails
"""

import torch
import torch.nn.functional as F
from torch_geometric.nn import TransE

import rig


class Triples(rig.Workload):
    def model(self):
        return TransE(num_nodes=500, num_relations=10, hidden_channels=16, sparse=True)

    def optimizers(self, model):
        return torch.optim.SparseAdam(model.parameters(), lr=0.01)

    def batch(self, step, rank, world_size):
        heads, relations, wrong_tails = torch.randint(500, (3, 48), generator=torch.Generator().manual_seed(step))
        triples = heads, relations % 10, (heads + relations % 10 + 1) % 500, wrong_tails
        return [column[rank::world_size] for column in triples]

    def loss(self, model, batch):
        heads, relations, tails, wrong_tails = batch
        right, wrong = model(heads.repeat(2), relations.repeat(2), torch.cat([tails, wrong_tails])).float().chunk(2)
        return F.softplus(1 + wrong - right).mean()


class WithItsOwnLoss(Triples):
    """The model is meant to be trained through its `loss` method. That goes round DDP, so no gradient is reduced."""

    def loss(self, model, batch):
        return getattr(model, "module", model).loss(*batch[:3])
