"""Recognises TorchRec's and FBGEMM's classes, by name, so that neither is imported."""

from functools import lru_cache
from typing import Any, Literal

Kind = Literal["sharded", "fused", "internal"]

_KINDS: dict[str, Kind | None] = {
    "torchrec.distributed.model_parallel.DistributedModelParallel": None,
    "torchrec.distributed.types.ShardedModule": "sharded",
    "torchrec.modules.fused_embedding_modules.FusedEmbeddingBagCollection": "fused",
    "torchrec.modules.fused_embedding_modules.FusedEmbeddingCollection": "fused",
    "fbgemm_gpu.split_table_batched_embeddings_ops_training.SplitTableBatchedEmbeddingBagsCodegen": "fused",
}


def kind_of(module: object) -> Kind | None:
    """Why the tensors under such a module are not followed: they are shards, kernels' buffers and routing tables."""
    module_class: type = type(module)
    return _kind_of_class(module_class)


@lru_cache(256)
def _kind_of_class(module_class: type) -> Kind | None:
    names = [f"{each.__module__}.{each.__qualname__}" for each in module_class.__mro__]
    if known := [name for name in names if name in _KINDS]:
        return _KINDS[known[0]]
    return "internal" if names[0].startswith("torchrec.distributed.") else None


def only_delegates(optimizer: Any) -> bool:
    """TorchRec's keyed optimizers update nothing: they step torch's optimizers, or set a kernel's rate."""
    keyed = any(each.__name__ == "KeyedOptimizer" for each in type(optimizer).__mro__)
    return keyed and type(optimizer).step.__module__.startswith("torchrec.")
