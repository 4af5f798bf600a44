"""What the launcher and the processes that load a Workload tell each other. It imports no torch."""

from typing import Any, NamedTuple

from rig.config.schema import Config
from rig.rank.spec import RankSpec


class TrialResult(NamedTuple):
    device: str
    rank_local: list[str]


class WorkloadSpec(RankSpec, kw_only=True, frozen=True):
    config: Config
    workload: dict[str, Any] | bytes  # a `_target_` with its arguments, or a pickled instance
    local_rank: int  # the index of its GPU among those that it sees
    nodes: int = 1
