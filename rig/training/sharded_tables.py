"""Finds the tables that TorchRec has sharded in a model, and their fused optimizers. It does not import TorchRec."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def is_instance(item: object, path: str) -> bool:
    """`path` is the dotted name of a class, whose module need not have been imported."""
    module, _, name = path.rpartition(".")
    return isinstance(item, getattr(sys.modules.get(module), name, ()))


def is_sharded_tensor(item: object) -> bool:
    return is_instance(item, "torch.distributed._shard.sharded_tensor.ShardedTensor")


def collections(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost sharded modules, each with the prefix of its parameters' names."""
    if is_instance(module, "torchrec.distributed.types.ShardedModule"):
        yield prefix, module
    elif "torchrec" in sys.modules:
        for name, child in module.named_children():
            yield from collections(child, f"{prefix}{name}.")


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """A rank that has no shard of a table has an empty parameter for it."""
    return {prefix + name: each for prefix, module in collections(model) for name, each in module.named_parameters()}


def is_fused(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def fused_optimizers(model: nn.Module) -> dict[str, Any]:
    """By the prefix of the collection."""
    return {prefix: each.fused_optimizer for prefix, each in collections(model) if hasattr(each, "fused_optimizer")}
