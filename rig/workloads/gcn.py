"""A two-layer graph convolutional network that predicts which side each member of a karate club took.

The graph, which networkx ships, is from Wayne W. Zachary, "An Information Flow Model for Conflict and Fission in
Small Groups", Journal of Anthropological Research 33, 452-473 (1977).
"""

from collections.abc import Sequence
from typing import Any

import networkx as nx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rig.workloads import arguments
from rig.workloads.base import Supervised
from rig.workloads.batches import Batch, split_inputs, step_generator
from rig.workloads.sparse_matrix import LAYOUTS, SparseMatrix


class GcnNet(nn.Module):
    def __init__(self, adjacency: SparseMatrix, features: int, hidden: int) -> None:
        super().__init__()
        self.adjacency = adjacency
        self.first = nn.Linear(features, hidden)
        self.second = nn.Linear(hidden, 2)

    def forward(self, features: Tensor, nodes: Tensor) -> Tensor:
        """Convolve over the whole graph, and return the logits of `nodes`."""
        hidden = self.adjacency(self.first(features)).relu()
        logits: Tensor = self.adjacency(self.second(hidden))
        return logits[nodes]


class Gcn(Supervised):
    """Every rank and replica gets the whole graph, and takes the loss over its share of the 34 members."""

    def __init__(self, hidden: int = 16, layout: str = "coo", lr: float = 0.05) -> None:
        self.hidden = arguments.integer("hidden", hidden)
        self.layout = arguments.choice("layout", layout, LAYOUTS)
        super().__init__(lr)
        graph = nx.karate_club_graph()
        self.edges = list(graph.edges)
        self.sides = [int(club == "Officer") for _, club in graph.nodes(data="club")]

    def model(self) -> nn.Module:
        members = len(self.sides)
        adjacency = SparseMatrix(_normalised_adjacency(self.edges, members), self.layout)
        return GcnNet(adjacency, members, self.hidden)

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        nodes = torch.randperm(len(self.sides), generator=step_generator(step))
        share = Batch((nodes,), torch.tensor(self.sides)[nodes]).shard(rank, world_size)
        return share._replace(inputs=(torch.eye(len(self.sides)), *share.inputs))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.weight * F.cross_entropy(model(*batch.inputs).float(), batch.target)

    def scatter(self, inputs: tuple[Any, ...], n: int) -> Sequence[Sequence[Any]]:
        features, nodes = inputs
        return [(features, *share) for share in split_inputs((nodes,), n)]


def _normalised_adjacency(edges: list[tuple[int, int]], nodes: int) -> Tensor:
    """D^-1/2 (A + I) D^-1/2 of an undirected graph."""
    one_way = torch.tensor(edges).T
    indices = torch.cat([one_way, one_way.flip(0), torch.arange(nodes).expand(2, -1)], dim=1)
    scale = indices[0].bincount().float().rsqrt()
    return torch.sparse_coo_tensor(indices, scale[indices].prod(0), (nodes, nodes), check_invariants=True)
