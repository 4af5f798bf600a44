"""The ranks' pieces of a sharded tensor, and the whole tensor that rank 0 joins them to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig import devices
from rig.hooks.adapters import dtensor
from rig.sparse.boxes import Box
from rig.training.sharded_tables import is_sharded_tensor


class CannotJoin(Exception):
    """The ranks' state cannot be made into that of one process. The message says why."""


@dataclass
class Piece:
    box: Box
    values: Tensor

    def copied(self) -> "Piece":
        """On the CPU, and with a storage of its own, since pickle writes all of a storage."""
        with devices.current.suspended():
            return Piece(self.box, self.values.detach().to("cpu", copy=True))


Pieces = dict[str, list[Piece]]


def pieces_of(tensor: Any) -> list[Piece]:
    """This rank's, of a DTensor or a ShardedTensor."""
    if is_sharded_tensor(tensor):
        places = ((each.metadata, each.tensor) for each in tensor.local_shards())
        return [Piece(Box.at(tensor.size(), at.shard_offsets, at.shard_sizes), values) for at, values in places]
    if any(each.is_partial() for each in tensor.placements):
        raise CannotJoin("it keeps a DTensor that is a partial result on each rank")
    if type(values := dtensor.local(tensor)).__name__ == "LocalShardsWrapper":
        raise CannotJoin("TorchRec gives its tables as DTensors")
    return [Piece(dtensor.box_of(tensor), values)]


def join(by_rank: Sequence[Pieces]) -> dict[str, Tensor]:
    """The whole tensors, on the CPU."""
    with devices.current.suspended():
        keys = dict.fromkeys(key for pieces in by_rank for key in pieces)
        return {key: _whole(key, [each for pieces in by_rank for each in pieces.get(key, ())]) for key in keys}


def _whole(key: str, pieces: list[Piece]) -> Tensor:
    distinct = {each.box: each for each in pieces}
    shapes = {box.shape for box in distinct}
    if len(shapes) != 1 or sum(box.numel for box in distinct) != torch.Size(*shapes).numel():
        raise CannotJoin(f"only some ranks have their shard of {key}")
    for each in pieces:
        if each is not (other := distinct[each.box]) and not each.values.allclose(other.values, 0, 0, equal_nan=True):
            raise CannotJoin(f"the ranks disagree on {key}")
    whole = pieces[0].values.new_empty(*shapes)
    for box, each in distinct.items():
        box.put(each.values, whole)
    return whole
