"""What the processes of an extra run are told. It imports no torch."""

import os
from typing import Literal

import msgspec
from msgspec import Struct

VARIABLE = "RIG_TRACE"
SEVERAL_RANKS = "the one-process run still asks for several ranks"  # in the error that ends it

Position = tuple[int, int, int, int]  # the line and column at which an expression starts, and at which it ends


class WorldSize(Struct, kw_only=True, frozen=True):
    """Where a script's source holds its world size."""

    size: int
    positions: dict[str, list[Position]]  # by file
    constant_factor: str | None = None  # code that may scale by the world size, and that keeps its value


class TraceSpec(Struct, kw_only=True, frozen=True):
    folder: str
    steps: int
    virtual_gpus: int = 0
    source: str | None = None  # the folder of the recording that is replayed
    stored: bool = False  # for `rig record`: mixed precision stays on, and what a replay overwrites is noted
    world_size: WorldSize | None = None  # in a one-process run
    manual: bool = False  # these two as in the recording's trace
    direct: bool = False
    variables: bool = False  # the batches are taken from the variables of the training loop
    follows: tuple[int | None, ...] = ()  # for each rank, as in its trace

    # As in `rig.parity.routes.Replay`.
    one_process: bool = False
    grouping: Literal["same", "shuffled", "mirrored"] = "same"
    ratio: int = 1
    perturbation: int = 0
    stacked: bool = False
    repeated: bool = False


def received() -> TraceSpec:
    return msgspec.json.decode(os.environ[VARIABLE], type=TraceSpec)
