"""Skip-gram with negative sampling: two sparse tables, and a dense EmbeddingBag with one empty lookup."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.workloads import arguments
from rig.workloads.base import Jagged
from rig.workloads.batches import Bags, Batch, random_bags, step_generator
from rig.workloads.optimizers import adam, for_tables


class SkipGramNet(nn.Module):
    def __init__(self, vocabulary: int, dim: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, dim, sparse=True)
        self.contexts = nn.Embedding(vocabulary, dim, sparse=True)
        self.subwords = nn.EmbeddingBag(vocabulary, dim, mode="mean")
        for table in self.parameters():
            nn.init.normal_(table, std=dim**-0.5)

    def forward(self, words: Tensor, contexts: Tensor, *subwords: Bags) -> Tensor:
        """Score each word against its row of candidate contexts."""
        vectors = self.words(words)
        for bags in subwords:
            vectors = vectors + self.subwords(bags.ids, bags.offsets)
        scores: Tensor = (self.contexts(contexts) * vectors.unsqueeze(1)).sum(2)
        return scores


class SkipGram(Jagged):
    """A word has four kinds of subword. No word has any of the last kind: that lookup has no ids, and zero offsets."""

    criterion = staticmethod(F.binary_cross_entropy_with_logits)

    def __init__(
        self, vocabulary: int = 1000, dim: int = 16, negatives: int = 5, batch_size: int = 128, lr: float = 0.01
    ) -> None:
        self.vocabulary = arguments.integer("vocabulary", vocabulary)
        self.dim = arguments.integer("dim", dim)
        self.negatives = arguments.integer("negatives", negatives)
        self.batch_size = arguments.batch_size(batch_size)
        super().__init__(lr)

    def model(self) -> nn.Module:
        return SkipGramNet(self.vocabulary, self.dim)

    def optimizers(self, model: SkipGramNet) -> Sequence[Optimizer]:
        sparse = [*model.words.parameters(), *model.contexts.parameters()]
        return [for_tables(sparse, self.lr), adam(model.subwords.parameters(), self.lr)]

    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        generator, size = step_generator(step), self.batch_size
        words = torch.randint(self.vocabulary, (size,), generator=generator)
        contexts = torch.randint(self.vocabulary, (size, 1 + self.negatives), generator=generator)
        contexts[:, 0] = (words + 1) % self.vocabulary
        is_context = torch.zeros(contexts.shape)
        is_context[:, 0] = 1
        lengths = torch.randint(1, 4, (4, size), generator=generator)
        lengths[-1] = 0
        subwords = [random_bags(kind, self.vocabulary, generator) for kind in lengths]
        return Batch((words, contexts, *subwords), is_context).shard(rank, world_size)
