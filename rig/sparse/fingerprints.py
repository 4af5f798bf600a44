"""Short digests that differ when any bit differs. `torch.hash_tensor` does not fit: it ignores order."""

from functools import cache, lru_cache

import torch
import xxhash
from torch import Tensor

from rig.sparse import host
from rig.sparse.layouts import parts

_WIDTH = 1024  # words that are multiplied and summed before mixing
_CHUNK = 1 << 25  # bytes widened at a time
_ODD = -0x61C8864680B583EB  # 2**64 over the golden ratio, as a signed number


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


def outline(tensor: Tensor) -> bytes:
    return _outline(tensor.layout, tensor.dtype, tensor.shape)


@lru_cache(maxsize=4096)
def _outline(layout: torch.layout, dtype: torch.dtype, shape: torch.Size) -> bytes:
    return f"{layout}{dtype}{shape}".encode()


def words_on_device(tensor: Tensor) -> list[Tensor]:
    """The stored bits as one int64 for each chunk, computed on the tensor's device without synchronising.

    Each 32-bit word is multiplied by its own odd number, so changing any one word always changes the result.
    """
    digests = []
    for part in parts(tensor):
        for chunk in _bytes(part).split(_CHUNK) if part.numel() else ():
            padding = -len(chunk) % (4 * _WIDTH if len(chunk) > 4 * _WIDTH else 4)
            aligned = torch.cat([chunk, chunk.new_zeros(padding)]) if padding or chunk.storage_offset() % 4 else chunk
            words = aligned.view(torch.int32).view(-1, min(_WIDTH, len(aligned) // 4))
            digests.append(_mix(_weighted(words) + torch.arange(len(words), device=words.device) * _ODD).sum()[None])
    return digests


def changed_rows(before: Tensor, after: Tensor) -> Tensor:
    """For each row of two dense tensors, whether any bit differs. A NaN therefore equals itself."""
    old, new = (_bytes(tensor).view(len(before), -1) for tensor in (before, after))
    if not (old.shape[1] % 8 or old.storage_offset() % 8 or new.storage_offset() % 8):
        old, new = old.view(torch.int64), new.view(torch.int64)
    return (old != new).any(dim=1)


def _weighted(words: Tensor) -> Tensor:
    return (words * _multipliers(words.device)[: words.shape[1]]).sum(1)


@cache
def _multipliers(device: torch.device) -> Tensor:
    return _mix(torch.arange(1, _WIDTH + 1, device=device) * _ODD) | 1


def _mix(values: Tensor) -> Tensor:
    """A bijection that spreads every bit. torch shifts in the sign, so the mask makes the shift a logical one."""
    for _ in range(2):
        values = (values ^ ((values >> 32) & 0xFFFFFFFF)) * _ODD
    return values


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, but a view of another dtype needs stride 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
