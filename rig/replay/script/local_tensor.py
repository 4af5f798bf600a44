"""What one rank of an extra run holds of a tensor: all of it, a wrapper's shard, or a shard that the script made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from rig import devices
from rig.hooks.adapters.dtensor import is_dtensor
from rig.hooks.model_tensors import is_readable, may_be_sharded
from rig.hooks.shards import Shard
from rig.sparse.boxes import Box
from rig.store.traces import Place


@dataclass(frozen=True)
class LocalTensor:
    tensor: Tensor
    box: Box | None = None
    """None if every rank has the whole tensor."""
    shard: Shard | None = None
    fused_rate: Callable[[], float | None] | None = None
    """If a kernel updates it during backward: that kernel's learning rate, or None on a rank without one."""
    doubt: str | None = None
    """Why its gradient may rightly differ from that of one process."""

    @property
    def is_readable(self) -> bool:
        if not (is_readable(values := self.values) if self.shard else not may_be_sharded(values := self.tensor)):
            return False
        # FSDP frees the storage of a gathered parameter, and reading that would crash.
        return values.layout != torch.strided or not values.numel() or values.untyped_storage().nbytes() > 0

    @property
    def is_empty(self) -> bool:
        return self.box is not None and not self.box.numel

    @property
    def is_parameter(self) -> bool:
        return self.shard is not None or isinstance(self.tensor, torch.nn.Parameter)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor."""
        return tuple(self.tensor.shape) if self.box is None else self.box.shape

    @property
    def values(self) -> Tensor:
        """A view, which can be written to. It has the box's values in their order, but may have another shape."""
        return self.tensor if self.shard is None else self.shard.local(self.tensor)

    def in_box(self, values: Tensor) -> Tensor:
        return values if self.shard is None else values.detach().reshape(self.shard.box.sizes)

    def gradient(self) -> Tensor | None:
        """A DTensor's partial sums are added up first, as the optimizer would do, so all of its ranks must ask."""
        if self.shard is None:
            return self.tensor.grad
        if (gradient := self.shard.gradient(self.tensor)) is None:
            return None
        if self._is_laid_out_otherwise(gradient):
            with torch.no_grad():
                gradient = cast(Any, gradient).redistribute(placements=cast(Any, self.tensor).placements)
        return None if self.is_empty else self.in_box(self.shard.local(gradient))

    def set_gradient(self, values: Tensor | None) -> None:
        if self.shard is None:
            return _set_plain_gradient(self.tensor, values)
        own, flat = self.shard.gradient(self.tensor), self.shard.box.flat
        if (values is None and own is None) or (flat and self.is_empty):
            return None
        if values is None and not flat:  # a flat parameter's gradient is also that of its other members
            self.tensor.grad = None
            return None
        if own is None or self._is_laid_out_otherwise(own):
            self.tensor.grad = own = torch.zeros_like(self.tensor)
        with devices.current.suspended():
            local = self.shard.local(own)
            local.zero_() if values is None else local.copy_(values.to_dense().reshape(local.shape))
        return None

    def _is_laid_out_otherwise(self, gradient: Any) -> bool:
        return is_dtensor(gradient) and gradient.placements != cast(Any, self.tensor).placements


def box_at(place: Place, shape: tuple[int, ...]) -> Box:
    """Of a rank's tensor with this shape."""
    if (dim := place.dim) is None:
        return Box.whole(shape)
    whole = (*shape[:dim], place.length, *shape[dim + 1 :])
    if place.step == 1:
        return Box.at(whole, [place.start * (each == dim) for each in range(len(shape))], shape)
    ranges = list(Box.whole(whole).ranges)
    ranges[dim] = tuple((at, at + 1) for at in range(place.start, place.length, place.step))
    return Box(whole, tuple(ranges))


def _set_plain_gradient(tensor: Tensor, values: Tensor | None) -> None:
    with devices.current.suspended():
        if values is None:
            tensor.grad = None
        elif tensor.grad is not None and tensor.grad.layout == values.layout == torch.strided:
            tensor.grad.copy_(values)
        else:
            tensor.grad = devices.current.place_like(values.to(tensor.device, tensor.dtype).clone(), tensor)
