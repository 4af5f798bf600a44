"""Trees of unequal size, encoded one by one, padded to one length and concatenated."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rig.workloads import arguments
from rig.workloads.base import Jagged
from rig.workloads.batches import Batch, step_generator

VOCABULARY, WORD_DIM = 100, 8


class TreeEncoder(nn.Module):
    """Encodes a tree, which has a row of (word, parent's position) for each node, as [length, 1, hidden]."""

    def __init__(self, length: int, hidden: int) -> None:
        super().__init__()
        self.length = length
        self.words = nn.Embedding(VOCABULARY, WORD_DIM)
        self.combine = nn.Linear(2 * WORD_DIM, hidden)

    def forward(self, tree: Tensor) -> Tensor:
        words, parents = tree.unbind(1)
        with_parent = self.words(torch.stack([words, words[parents]], dim=1)).flatten(1)
        return self.pad(self.combine(with_parent.unsqueeze(1)).tanh())

    def pad(self, states: Tensor) -> Tensor:
        return F.pad(states, (0, 0, 0, 0, 0, self.length - len(states)))


class DataPaddingEncoder(TreeEncoder):
    def pad(self, states: Tensor) -> Tensor:
        zeros = states.new_zeros(self.length - len(states), *states.shape[1:])
        states.data = torch.cat([states.data, zeros])
        return states


class TreeNet(nn.Module):
    def __init__(self, encoder: TreeEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(encoder.combine.out_features, 1)

    def forward(self, trees: list[Tensor]) -> Tensor:
        states = torch.cat([self.encoder(tree) for tree in trees], dim=1)
        output: Tensor = self.head(states.mean(0))
        return output.squeeze(1)


class Trees(Jagged):
    """The encoder pads with `F.pad`, which autograd records."""

    def __init__(
        self, lengths: Sequence[int] = (85, 57), hidden: int = 512, batch_size: int = 8, lr: float = 0.001
    ) -> None:
        self.lengths = arguments.integers("lengths", lengths)
        self.hidden = arguments.integer("hidden", hidden)
        self.batch_size = arguments.batch_size(batch_size)
        super().__init__(lr)

    def model(self) -> nn.Module:
        return TreeNet(TreeEncoder(max(self.lengths), self.hidden))

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        generator = step_generator(step)
        trees = [_random_tree(self.lengths[i % len(self.lengths)], generator) for i in range(self.batch_size)]
        return Batch((trees,), torch.randn(self.batch_size, generator=generator)).shard(rank, world_size)


class TreesPaddedThroughData(Trees):
    """The encoder pads by assigning to `.data`, so autograd keeps the old length and backward fails."""

    def model(self) -> nn.Module:
        return TreeNet(DataPaddingEncoder(max(self.lengths), self.hidden))


def _random_tree(nodes: int, generator: torch.Generator) -> Tensor:
    words = torch.randint(VOCABULARY, (nodes,), generator=generator)
    # A parent precedes its child, and the root is its own parent.
    parents = (torch.rand(nodes, generator=generator) * torch.arange(nodes)).long()
    return torch.stack([words, parents], dim=1)
