"""What the launcher tells a rank. It imports no torch."""

import os
from pathlib import Path

from msgspec import Struct

from rig.store.folder import RunFolder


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

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(Path(self.folder))

    @property
    def measures_on_device(self) -> bool:
        """RIG_METER=device runs the GPUs' code on a CPU, to test it."""
        return self.on_gpus or os.environ.get("RIG_METER") == "device"
