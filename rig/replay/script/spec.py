"""What the processes of an extra run are told. It imports no torch."""

from typing import Literal

from msgspec import Struct

VARIABLE = "RIG_TRACE"


class TraceSpec(Struct, kw_only=True, frozen=True):
    folder: str
    steps: int
    virtual_gpus: int = 0
    source: str | None = None  # the folder of the recording that is replayed

    # As in `rig.parity.routes.Replay`.
    one_process: bool = False
    grouping: Literal["same", "shuffled", "mirrored"] = "same"
    ratio: int = 1
    perturbation: int = 0
