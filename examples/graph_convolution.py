"""PyTorch Geometric's GCN, with a sparse adjacency, a lazy first layer and BatchNorm.

python -m rig workload._target_=examples.graph_convolution.KarateGcn
"""

import torch
import torch.nn.functional as F
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import GCN
from torch_geometric.utils import to_torch_csr_tensor

import rig


class KarateGcn(rig.Workload):
    """Every rank convolves over the whole graph, and takes the loss over its share of 24 members."""

    def __init__(self):
        self.graph = KarateClub()[0]

    def model(self):
        return GCN(in_channels=-1, hidden_channels=16, num_layers=2, out_channels=4, norm="batch_norm", dropout=0.1)

    def optimizers(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    def batch(self, step, rank, world_size):
        members = torch.randperm(34, generator=torch.Generator().manual_seed(step))[:24][rank::world_size]
        return self.graph.x, to_torch_csr_tensor(self.graph.edge_index), members, self.graph.y[members]

    def loss(self, model, batch):
        features, adjacency, members, clubs = batch
        return F.cross_entropy(model(features, adjacency)[members].float(), clubs)
