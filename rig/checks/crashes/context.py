"""One exception, with the state of the rank that raised it."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from rig.checks.findings import RawFinding
from rig.checks.ranks import RankState
from rig.store.events import Crashed, Raised, TensorInfo


@dataclass(frozen=True)
class CrashContext:
    error: Raised
    crash: Crashed
    state: RankState
    faults: Mapping[str, RawFinding]  # the first earlier fault of each code
    peers: Mapping[int, RankState]

    def earlier(self, *codes: str) -> list[RawFinding]:
        """The earlier fault with the first of these codes that has one."""
        return [self.faults[code] for code in codes if code in self.faults][:1]

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.error.message, re.IGNORECASE) is not None

    def within(self, pattern: str) -> bool:
        """Whether a function with such a qualified name was running."""
        return any(re.fullmatch(pattern, call) for call in self.error.calls)

    @property
    def in_backward(self) -> bool:
        return self.within("_engine_run_backward")

    @property
    def home(self) -> str:
        """The device of the replica or rank that raised. A script does not say, so it is where most weights are."""
        weights = Counter(each.device for each in self.tensors if (each.role, each.layout) == ("parameter", "dense"))
        return self.error.device or self.state.device or max(weights, key=weights.__getitem__, default="cpu")

    @property
    def ddp_ranks(self) -> int:
        """The number of ranks in DDP's group; 0 without DDP."""
        return len(self.state.wrapping.ranks) if self.state.wrapping else 0

    @property
    def tensors(self) -> list[TensorInfo]:
        return list(self.state.tensors.values())

    @property
    def sparse_tables(self) -> list[TensorInfo]:
        return [tensor for tensor in self.tensors if tensor.sparse_table and tensor.trainable]

    @property
    def operands(self) -> list[TensorInfo]:
        return [operand.tensor for operand in self.error.operands]

    @property
    def on_line(self) -> list[TensorInfo]:
        return [operand.tensor for operand in self.error.operands if operand.on_line]

    @property
    def table(self) -> TensorInfo | None:
        """The weight of the lookup that raised, if one did."""
        if not self.within("embedding(_bag)?"):
            return None
        return next((each for each in self.on_line if each.role != "other" and len(each.shape) == 2), None)
