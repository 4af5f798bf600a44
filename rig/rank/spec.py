"""What the launcher tells a rank. It imports no torch."""

import math
import os
from pathlib import Path

from msgspec import Struct

from rig.store.folder import RankFolder, RunFolder
from rig.store.records import Plan

_MOST_IDLE_SECONDS = 10.0


class RankSpec(Struct, kw_only=True, frozen=True):
    folder: str
    run_id: str
    attempt: int
    rank: int
    ranks: int
    virtual_gpus: int = 0
    on_gpus: bool = False  # real ones
    every: int = 1
    light: bool = False
    probes: bool = False  # also compare what an index and a token mean on each rank
    spool: str | None = None  # a private folder on this node, with a folder for each rank's latest events

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(Path(self.folder))

    def spool_of(self, folder: RankFolder) -> Path | None:
        return None if self.spool is None else spool_of(Path(self.spool), folder)

    @property
    def measures_on_device(self) -> bool:
        """RIG_METER=device runs the GPUs' code on a CPU, to test it."""
        return self.on_gpus or os.environ.get("RIG_METER") == "device"


def spool_of(spool: Path, folder: RankFolder) -> Path:
    return spool / f"{folder.path.parent.name}-{folder.path.name}"


def idle_beside(spool: Path) -> Path:
    """Where the rank with that spool records a short pause."""
    return spool.with_suffix(".idle")


def idle_seconds(plan: Plan) -> float:
    """A longer pause may become a stall, so all that a node knows of it goes to the run's folder."""
    return min(_MOST_IDLE_SECONDS, (plan.timeout or plan.warn_after or math.inf) / 4)
