"""Attention on DTensors. DTensor has sharding rules for CUDA's attention kernels, and none for the CPU's."""

import math
from typing import Any

import torch

from rig.virtual.tags import on_gpu, tag_of, tensors_in

attend = torch.nn.functional.scaled_dot_product_attention


def is_sharded(args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = tensors_in([*args, *kwargs.values()])
    return all(type(each).__name__ == "DTensor" and on_gpu(tag_of(each)) for each in tensors)


def attend_locally(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """As with CUDA's kernels, each rank attends for its own samples or heads, and all other dimensions are gathered."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, operands = query.device_mesh, (query, key, value)

    def is_kept(placement: Any) -> bool:
        if type(placement) is not Shard or placement.dim >= query.dim() - 2:
            return False
        count = math.prod(mesh.size(at) for at, each in enumerate(query.placements) if each == placement)
        return all(each.size(placement.dim) % count == 0 for each in operands)

    placements = [each if is_kept(each) else Replicate() for each in query.placements]

    def local(tensor: Any) -> Any:
        """A mask may be broadcast along a sharded dimension. Its gradient is then a sum over the ranks."""
        own, gradient = list(placements), list(placements)
        for at, each in enumerate(placements):
            if isinstance(each, Shard):
                dim = each.dim - query.dim() + tensor.dim()
                own[at], gradient[at] = (
                    (Shard(dim),) * 2 if dim >= 0 and tensor.size(dim) > 1 else (Replicate(), Partial())
                )
        return tensor.redistribute(placements=own).to_local(grad_placements=gradient)

    mask = None if attn_mask is None else local(attn_mask)
    return DTensor.from_local(attend(local(query), local(key), local(value), mask, *args, **kwargs), mesh, placements)
