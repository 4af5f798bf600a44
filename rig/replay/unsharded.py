"""A snapshot of sharded training that restores as the training of one process.

Each rank copies its own shards and sends them with its summary, after the step. So the rig adds no collective to the
step, and ranks that disagree on what to do next cannot block each other in it.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from rig import devices
from rig.hooks.adapters import dtensor
from rig.hooks.adapters.torchrec_tables import Table
from rig.replay import unsharded_fsdp, unsharded_torchrec, wrapper_stubs
from rig.replay.pieces import CannotJoin, Piece, Pieces, piece_of
from rig.replay.snapshot import Snapshot, set_attributes
from rig.training.setup import Training
from rig.training.strategies import RankInfo


class UnshardedSnapshot(Snapshot):
    """It has an empty tensor in place of each sharded one, until `fill` is called."""

    def __init__(self, training: Training, without_hooks: Collection[int], rank_info: RankInfo) -> None:
        self._device, model = rank_info.device, training.model
        self._places: dict[str, int] = {}  # in `tensors`
        with devices.current.suspended():
            self._sharded = unsharded_fsdp.sharded_parameters(model, rank_info.ranks)
            tables, self._names = unsharded_torchrec.tables(model), _names(training)
            self._tables = {id(table.holder.weight): (name, table) for name, table in tables.items()}
            self.pieces: Pieces = {}
            for name, table in tables.items():
                self.pieces |= unsharded_torchrec.fused_states(name, table)
        super().__init__(training, without_hooks)
        self.pieces = {key: each.copied() for key, each in self.pieces.items()}
        del self._sharded, self._tables

    def fill(self, whole: dict[str, Tensor]) -> None:
        """`whole` has the joined pieces of all ranks."""
        for key, place in self._places.items():
            self.tensors[place] = whole[key].to(self._device)

    def unsharded(self, whole: dict[str, Tensor]) -> Training:
        """The one copy that is only read. It must be made before the training goes on."""
        self.copy_tensors(set(map(id, self.tensors)))
        self.fill(whole)
        training: Training = self.restore(wrapper_stubs.unwrapped, last=True)
        return training

    def _reduce(self, item: Any) -> Any:
        if id(item) in self._sharded:
            return _same, (self._sharded[id(item)],)
        if unsharded_fsdp.is_internal(item):
            raise CannotJoin("the workload or the model refers to FSDP's own state")
        if (replaced := unsharded_torchrec.reduce(item)) is not None:
            return replaced
        reduced = super()._reduce(item)
        if isinstance(item, nn.Module) and reduced[0] is object.__new__:
            kind, attributes = unsharded_fsdp.plain_class(item), unsharded_fsdp.plain_attributes(item)
            return object.__new__, (kind,), attributes, None, None, set_attributes
        return reduced

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if (table := self._tables.get(id(tensor))) is not None:
            return self._reduce_table(*table, tensor)
        if not dtensor.is_dtensor(tensor):
            return super()._reduce_tensor(tensor)
        key = self._names.get(id(tensor), f"DTensor number {len(self._places)}")
        kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
        attributes = {name: value for name, value in vars(tensor).items() if not name.startswith("_")}
        trained = tensor.is_leaf and tensor.requires_grad
        return self._reduce_as(tensor, self._placeholder(key, piece_of(tensor)), kind, attributes, trained)

    def _reduce_table(self, name: str, table: Table, weight: Tensor) -> Any:
        if table.shard.frozen:
            raise CannotJoin(f"{name} was frozen before it was sharded, which TorchRec does not keep")
        if table.shard.fused:
            values = self._placeholder(name, Piece(table.shard.box, table.shard.local(weight)))
            return self._reduce_as(weight, values, nn.Parameter, {"_in_backward_optimizers": []}, True)
        if table.shard.replicas != table.shard.ranks:  # rank 0 may have no optimizer state for it
            raise CannotJoin(f"{name} is sharded, and has no fused optimizer")
        return self._reduce_as(weight, weight, nn.Parameter, {}, weight.requires_grad)

    def _placeholder(self, key: str, piece: Piece) -> Tensor:
        self.pieces[key], self._places[key] = piece, len(self.tensors)
        return torch.empty(0, device="cpu")


def _names(training: Training) -> dict[int, str]:
    """A rank can lack a gradient or a state that another has, so their order does not identify them."""
    names = {id(each): name for name, each in (*training.model.named_parameters(), *training.trained.items())}
    for name, tensor in training.trained.items():
        if dtensor.is_dtensor(tensor):
            names[id(tensor.grad)] = f"the gradient of {name}"
            for number, optimizer in enumerate(training.optimizers):
                for key, state in getattr(optimizer, "state", {}).get(tensor, {}).items():
                    names[id(state)] = f"{key} of {name} in optimizer {number}"
    return names


def _same(item: Any) -> Any:
    return item
