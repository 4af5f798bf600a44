"""Digests of whole tensors on the host. Recordings store them, so they never change. Journals use `scan`'s hash."""

from functools import lru_cache

import torch
import xxhash
from torch import Tensor

from rig.sparse import host
from rig.sparse.layouts import parts


def fingerprint(*tensors: Tensor) -> str:
    """A digest of the tensors' layouts, shapes, dtypes and stored bits. Strides and devices do not count."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(_outline(layout := tensor.layout, tensor.dtype, tensor.shape))
        for part in (tensor,) if layout is torch.strided else parts(tensor):
            if (stored := host.memory(part)) is not None:
                digest.update(stored)
            elif part.numel():
                digest.update(_bytes(part).cpu().numpy().data)
    return digest.hexdigest()


@lru_cache(maxsize=4096)
def _outline(layout: torch.layout, dtype: torch.dtype, shape: torch.Size) -> bytes:
    return f"{layout}{dtype}{shape}".encode()


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, but a view of another dtype needs stride 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
