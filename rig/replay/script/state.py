"""Sketches and overwrites a script's weights and gradients. Sparse tensors stay sparse."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from rig import devices
from rig.replay.script.local_tensor import LocalTensor
from rig.replay.script.saved import Saved
from rig.sparse import sketches
from rig.sparse.boxes import Box
from rig.store.traces import Array

_ROUNDINGS = 4  # by which a perturbation of 1 moves a float32 weight


def sketch(tensor: Tensor, box: Box | None = None) -> Array:
    with torch.no_grad(), devices.current.suspended():
        if tensor.layout == torch.strided:
            sums = sketches.sketch(tensor, box, dtype=torch.float64)
        else:
            entries = tensor.detach().to_sparse_coo().coalesce()
            if box is None or not box.key:
                sums = sketches.sketch_as_dense(entries)
            else:
                sums = sketches.sketch(
                    entries if entries.sparse_dim() == 1 else entries.to_dense(), box, dtype=torch.float64
                )
        result = sums.double().cpu().numpy()
    result[-1] **= 0.5
    return result


def sketch_weights(held: LocalTensor, *, finite: bool = False) -> Array:
    """`finite`: an attention mask holds infinities, which would hide any change of it."""
    with devices.current.suspended():
        values = held.in_box(held.values)
        if finite and values.layout == torch.strided and values.is_floating_point():
            values = values.detach().nan_to_num(0.0, 1e4, -1e4)
        return sketch(values, held.box)


def overwrite_weights(tensors: Mapping[str, LocalTensor], recorded: Mapping[str, Saved]) -> list[str]:
    """Returns the names of the recorded parameters that do not fit."""
    misfits = []
    with torch.no_grad(), devices.current.suspended():
        for name, saved in recorded.items():
            if (held := tensors.get(name)) is None or held.is_empty:  # such as a copy that only rank 0 keeps
                continue
            own, values = held.values, saved.take(held) if saved.fits(held) else None
            if values is None or own.layout != values.layout:
                misfits += [name] * held.is_parameter
            elif own.layout == torch.strided:
                own.data.copy_(values if held.shard is None else values.reshape(own.shape))
            elif own.is_sparse and held.is_parameter:
                own.copy_(values)
    return misfits


def overwrite_gradient(held: LocalTensor, saved: Saved | None) -> None:
    if saved is not None and saved.fits(held):
        with torch.no_grad():
            with devices.current.suspended():
                values = saved.take(held)
            held.set_gradient(values)


def perturb(tensors: Iterable[LocalTensor], size: int, seed: int) -> None:
    """Move each weight up or down at random, by `size` times a few rounding errors. Replicas move alike."""
    shared = torch.Generator().manual_seed(seed)
    with torch.no_grad(), devices.current.suspended():
        for held in tensors:
            if held.is_parameter and (own := held.values).is_floating_point() and own.layout == torch.strided:
                # The ranks' shards differ in number and size, so they must not move the others' generator.
                generator = shared if held.box is None else torch.Generator().manual_seed(seed + own.numel())
                epsilon = max(torch.finfo(own.dtype).eps, _ROUNDINGS * torch.finfo(torch.float32).eps)
                signs = torch.randint(2, own.shape, generator=generator, dtype=torch.int8, device="cpu").mul_(2).sub_(1)
                own.data.addcmul_(own.data, signs.to(own.device), value=size * epsilon)
