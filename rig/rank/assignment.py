"""What the launcher hands to the processes that it starts. It imports no torch."""

from dataclasses import dataclass
from typing import Any

from rig.config.schema import Config
from rig.store.folder import RunFolder


@dataclass(frozen=True)
class TrialResult:
    """What a trial load of the workload found out."""

    device: str
    rank_local: list[str]


@dataclass(frozen=True)
class Assignment:
    config: Config
    workload: dict[str, Any] | bytes
    """A `_target_` with its arguments, or a pickled instance."""
    device: str
    folder: RunFolder
    run_id: str
    attempt: int
    rank: int
    local_rank: int | None = None
    """The index of its GPU among those that it sees, if that is not `rank`."""
    nodes: int = 1
