"""Sketches, saves and overwrites a script's weights and gradients. Sparse tensors stay sparse."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn

from rig import devices
from rig.hooks.model_tensors import is_readable
from rig.sparse import sketches
from rig.store.traces import Array

_ROUNDINGS = 4  # by which a perturbation of 1 moves a float32 weight
_ALWAYS_SAVED = 1 << 12  # a tensor with at most this many elements


def sketch(tensor: Tensor) -> Array:
    with torch.no_grad(), devices.current.suspended():
        if tensor.layout == torch.strided:
            sums = sketches.sketch(tensor, dtype=torch.float64)
        else:
            sums = sketches.sketch_as_dense(tensor.detach().to_sparse_coo().coalesce())
        result = sums.double().cpu().numpy()
    result[-1] **= 0.5
    return result


def finite_sketch(tensor: Tensor) -> Array:
    """An attention mask holds infinities, which would hide any change of it."""
    with devices.current.suspended():
        is_dense_float = tensor.layout == torch.strided and tensor.is_floating_point()
        return sketch(tensor.detach().nan_to_num(0.0, 1e4, -1e4) if is_dense_float else tensor)


def save(tensors: Mapping[str, Tensor | None], path: Path) -> None:
    with devices.current.suspended():
        plain = {
            name: t if t is None else t.detach().cpu() for name, t in tensors.items() if t is None or is_readable(t)
        }
        torch.save(plain, path)


class WeightSaver:
    """Saves a large tensor again only if it has changed. In fine-tuning, most weights are often frozen."""

    def __init__(self) -> None:
        self._saved: dict[str, object] = {}

    def save(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        save({name: each for name, each in tensors.items() if is_readable(each) and self._is_new(name, each)}, path)

    def _is_new(self, name: str, tensor: Tensor) -> bool:
        earlier = self._saved.pop(name, None)
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.numel() <= _ALWAYS_SAVED:
            return True
        with devices.current.suspended():
            content = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        self._saved[name] = tensor.shape, tensor.dtype, xxhash.xxh3_128_digest(content.data)
        return self._saved[name] != earlier


def overwrite_weights(tensors: Mapping[str, Tensor], paths: Sequence[Path]) -> list[str]:
    """`paths` are the files of all steps so far. Returns the names of the saved tensors that do not fit."""
    misfits, latest = [], {name: saved for path in paths for name, saved in _load(path).items()}
    with torch.no_grad(), devices.current.suspended():
        for name, saved in latest.items():
            if saved is None or (own := tensors.get(name)) is None:  # such as a copy that only rank 0 keeps
                continue
            if own.shape != saved.shape or own.layout != saved.layout:
                misfits += [name] * isinstance(own, nn.Parameter)
            elif own.layout == torch.strided:
                own.data.copy_(saved)
            elif own.is_sparse and isinstance(own, nn.Parameter):
                own.copy_(saved)
    return misfits


def overwrite_gradients(tensors: Mapping[str, Tensor], path: Path) -> None:
    with torch.no_grad(), devices.current.suspended():
        for name, saved in _load(path).items():
            if (own := tensors.get(name)) is None or (saved is not None and saved.shape != own.shape):
                continue
            if saved is not None and own.grad is not None and own.grad.layout == saved.layout == torch.strided:
                own.grad.copy_(saved)
            else:
                own.grad = (
                    saved if saved is None else devices.current.place_like(saved.to(own.device, own.dtype).clone(), own)
                )


def perturb(tensors: Mapping[str, Tensor], size: int, seed: int) -> None:
    """Move each weight up or down at random, by `size` times a few rounding errors."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad(), devices.current.suspended():
        for tensor in tensors.values():
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.layout == torch.strided:
                epsilon = max(torch.finfo(tensor.dtype).eps, _ROUNDINGS * torch.finfo(torch.float32).eps)
                signs = (
                    torch.randint(2, tensor.shape, generator=generator, dtype=torch.int8, device="cpu").mul_(2).sub_(1)
                )
                tensor.data.addcmul_(tensor.data, signs.to(tensor.device), value=size * epsilon)


def _load(path: Path) -> dict[str, Tensor | None]:
    return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True)) if path.exists() else {}
