"""The DLRM with its tables in TorchRec's EmbeddingBagCollection. TorchRec is optional, so only methods import it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from rig.training import torchrec
from rig.workloads import arguments
from rig.workloads.batches import Bags
from rig.workloads.distributed_checkpoint import DistributedCheckpoint
from rig.workloads.dlrm import Dlrm, DlrmNet
from rig.workloads.optimizers import adam

EPSILON = 1e-8


class CollectionNet(DlrmNet):
    def __init__(self, rows: Sequence[int], dim: int, hidden: int) -> None:
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        super().__init__(len(rows), 1, dim, hidden)
        self.features = [f"t{number}" for number in range(len(rows))]
        configs = [
            EmbeddingBagConfig(size, dim, name, feature_names=[name])
            for name, size in zip(self.features, rows, strict=True)
        ]
        self.tables = EmbeddingBagCollection(configs)

    def pool(self, sparse: Sequence[Bags]) -> list[Tensor]:
        from torchrec import KeyedJaggedTensor

        ids, lengths = (torch.cat(parts) for parts in zip(*sparse, strict=True))
        pooled = self.tables(KeyedJaggedTensor(self.features, ids, lengths=lengths))
        return [pooled[name] for name in self.features]


class DlrmTorchrec(DistributedCheckpoint, Dlrm):
    """The tables take the kinds of sharding in turn. Adagrad trains them, fused where they are sharded."""

    def __init__(
        self,
        tables: int = 4,
        rows: int = 1000,
        dim: int = 16,
        hidden: int = 32,
        batch_size: int = 840,  # 1 to 8 ranks get equal shares, which row-wise sharding needs under gloo
        ids_per_bag: int = 8,
        sharding: Sequence[str] = torchrec.SHARDINGS,
        lr: float = 0.01,
    ) -> None:
        super().__init__(tables, rows, dim, hidden, batch_size, ids_per_bag, lr=lr)
        if self.dim % 4:
            raise ValueError(f"dim must be a multiple of 4, as FBGEMM's kernels need, not {dim}")
        kinds = sharding if isinstance(sharding, list | tuple) and sharding else [sharding]
        self.sharding = [arguments.choice("sharding", kind, torchrec.SHARDINGS) for kind in kinds]
        torchrec.require()

    def model(self) -> nn.Module:
        return CollectionNet([self.rows] * self.tables, self.dim, self.hidden)

    def wrap(self, model: Any, **ddp_options: Any) -> nn.Module:
        from fbgemm_gpu.split_embedding_configs import EmbOptimType
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

        fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": self.lr, "eps": EPSILON}
        sharding = {name: self.sharding[number % len(self.sharding)] for number, name in enumerate(model.features)}
        options = {"sharding": sharding, "sharders": [EmbeddingBagCollectionSharder(fused_params=fused)]}
        return super().wrap(model, **options | ddp_options)

    def optimizers(self, model: DlrmNet) -> Sequence[Optimizer]:
        dense = adam([*model.bottom.parameters(), *model.top.parameters()], self.lr)
        unfused = [table for table in model.tables.parameters() if not torchrec.is_fused(table)]
        return [Adagrad(unfused, self.lr, eps=EPSILON), dense] if unfused else [dense]


class IdsBeyondTable(DlrmTorchrec):
    """The first table was sized for half of the ids. FBGEMM reads row 0 for the others, and raises nothing."""

    def model(self) -> nn.Module:
        return CollectionNet([max(1, self.rows // 2), *[self.rows] * (self.tables - 1)], self.dim, self.hidden)
