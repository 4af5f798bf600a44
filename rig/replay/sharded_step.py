"""What each rank records of a step of sharded training, and how rank 0 makes one process's step of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rig.hooks.adapters import dtensor
from rig.replay.fused_update import FusedUpdate
from rig.replay.pieces import CannotJoin, Piece, Pieces, join
from rig.replay.trace import Gradients, Trace
from rig.replay.unsharded_torchrec import FusedSettings


@dataclass
class RankShards:
    before: Pieces
    after: Pieces | None = None
    gradients: list[Pieces] = field(default_factory=list)  # after backward, and at each update
    settings: list[dict[str, FusedSettings]] = field(default_factory=list)  # at each backward pass

    def add_gradients(self, trace: Trace, trained: dict[str, Tensor]) -> None:
        boxes = {name: dtensor.box_of(each) for name, each in trained.items() if dtensor.is_dtensor(each)}
        for gradients in _recorded(trace):
            own = ((name, each) for name, each in gradients.items() if name in boxes and each is not None)
            self.gradients.append({name: Piece(boxes[name], each).copied() for name, each in own})


class JoinedStep:
    def __init__(self, ranks: Sequence[RankShards | None]) -> None:
        self._ranks = [each for each in ranks if each is not None and each.after is not None]
        if len(self._ranks) < len(ranks):
            raise CannotJoin("the state of another rank cannot be copied")
        if len({(len(each.gradients), len(each.settings)) for each in self._ranks}) > 1:
            raise CannotJoin("the ranks make different numbers of updates or backward passes")
        self.before = join([each.before for each in self._ranks])
        self.after = join([each.after or {} for each in self._ranks])

    def complete(self, trace: Trace, device: torch.device) -> None:
        """Replace rank 0's shards of the gradients by the whole gradients."""
        for index, gradients in enumerate(_recorded(trace)):
            whole = join([each.gradients[index] for each in self._ranks])
            gradients.update({name: each.to(device) for name, each in whole.items()})

    def fused_updates(self, names: Sequence[str]) -> dict[str, FusedUpdate]:
        updates = {}
        for name in names:
            settings = {at[name] for rank in self._ranks for at in rank.settings if name in at}
            state = f"{name} momentum1"
            weights, sums = (self.before[name], self.after[name]), (self.before.get(state), self.after.get(state))
            updates[name] = FusedUpdate(name, settings, len(self._ranks[0].settings), weights, sums)
        return updates


def _recorded(trace: Trace) -> list[Gradients]:
    return [trace.backward, *(update.gradients for update in trace.updates)]
