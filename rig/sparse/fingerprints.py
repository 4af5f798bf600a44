"""Short digests that differ when any bit differs. `torch.hash_tensor` is none: it ignores order."""

import torch
import xxhash
from torch import Tensor

from rig.sparse.layouts import parts

ALGORITHM = "xxh3-64"


def fingerprint(*tensors: Tensor) -> str:
    """A digest of the tensors' layouts, shapes, dtypes and stored bits. Strides and devices do not count."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(f"{tensor.layout}{tensor.dtype}{tuple(tensor.shape)}".encode())
        for part in parts(tensor):
            if part.numel():
                digest.update(_bytes(part).cpu().numpy().data)
    return digest.hexdigest()


def changed_rows(before: Tensor, after: Tensor) -> Tensor:
    """The rows of two dense tensors that differ in any bit, so that a NaN equals itself."""
    rows = len(before)
    differs = _bytes(before).view(rows, -1) != _bytes(after).view(rows, -1)
    return differs.any(dim=1).nonzero().flatten()


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, but a view of another dtype needs stride 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
