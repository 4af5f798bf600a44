"""The ranks' pieces of a sharded tensor, and the whole tensor that rank 0 joins them to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig import devices
from rig.hooks.adapters import dtensor
from rig.sparse.boxes import Box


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


Pieces = dict[str, Piece]


def piece_of(tensor: Any) -> Piece:
    """Of a DTensor. It may be a gradient or an optimizer's state, which no adapter claims."""
    if any(each.is_partial() for each in tensor.placements):
        raise CannotJoin("it keeps a DTensor that is a partial result on each rank")
    return Piece(dtensor.box_of(tensor), dtensor.local(tensor))


def join(by_rank: Sequence[Pieces]) -> dict[str, Tensor]:
    """The whole tensors, on the CPU."""
    with devices.current.suspended():
        keys = dict.fromkeys(key for pieces in by_rank for key in pieces)
        return {key: _whole(key, [pieces[key] for pieces in by_rank if key in pieces]) for key in keys}


def _whole(key: str, pieces: list[Piece]) -> Tensor:
    distinct = {each.box: each for each in pieces}
    shapes = {box.shape for box in distinct}
    if len(shapes) != 1 or sum(box.numel for box in distinct) != torch.Size(*shapes).numel():
        raise CannotJoin(f"only some ranks have their shard of {key}")
    for each in pieces:
        if each is not (other := distinct[each.box]) and not each.values.allclose(other.values, 0, 0, equal_nan=True):
            raise CannotJoin(f"the ranks disagree on {key}")
    filled = [each for each in distinct.values() if each.box.numel]  # an empty table has torch's default dtype
    whole = (filled or pieces)[0].values.new_empty(*shapes)
    for each in filled:
        each.box.put(each.values.reshape(each.box.sizes), whole)
    return whole
