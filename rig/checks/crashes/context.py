"""One exception, with the state of the rank that raised it."""

import re
from collections import Counter
from collections.abc import Mapping

from rig.checks.findings import RawFinding
from rig.checks.ranks import RankState
from rig.store.events import Crashed, Raised


class CrashContext:
    def __init__(
        self, error: Raised, crash: Crashed, rank: int, ranks: Mapping[int, RankState], faults: Mapping[str, RawFinding]
    ) -> None:
        self.error, self.crash, self.state, self.ranks, self._faults = error, crash, ranks[rank], ranks, faults
        self.in_backward = self.within("_engine_run_backward")
        self.ddp_ranks = len(self.state.wrapping.ranks) if self.state.wrapping else 0  # 0 without DDP
        self.tensors = list(self.state.tensors.values())
        self.sparse_tables = [tensor for tensor in self.tensors if tensor.sparse_table and tensor.trainable]
        self.operands = [operand.tensor for operand in error.operands]
        self.on_line = [operand.tensor for operand in error.operands if operand.on_line]
        # The weight of the lookup that raised, if a lookup did.
        tables = (each for each in self.on_line if each.role != "other" and len(each.shape) == 2)
        self.table = next(tables, None) if self.within("embedding(_bag)?") else None
        # The device of the replica or rank. A script does not declare one, so take the one that has most weights.
        weights = Counter(each.device for each in self.tensors if (each.role, each.layout) == ("parameter", "dense"))
        self.device = error.device or self.state.device or max(weights, key=weights.__getitem__, default="cpu")

    def earlier(self, *codes: str) -> list[RawFinding]:
        """The earlier fault with the first of these codes that has one."""
        return [self._faults[code] for code in codes if code in self._faults][:1]

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.error.message, re.IGNORECASE) is not None

    def within(self, pattern: str) -> bool:
        """Whether the qualified name of a function on the stack matches."""
        return any(re.fullmatch(pattern, call) for call in self.error.calls)
