"""The records beside the journals: the run's plan, and each rank's ending."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT = 1
WATCH = "watch"  # the strategy of a script's run; the script chooses the real one
MAX_RANKS = 65_536
_MAX_ATTEMPTS = 10_000


class Plan(Struct, kw_only=True):
    """A run's settings. With the journals and the endings, they are enough to judge it again."""

    format: int = FORMAT
    run_id: str
    name: str
    ranks: Annotated[int, Meta(ge=0, le=MAX_RANKS)]  # processes, and so journals; 0 until they are known
    strategy: str
    world_size: int
    device: str
    dtype: str = "fp32"  # empty for a test, whose body chooses it
    autocast: bool = False
    timeout: float | None = None
    command: str | None = None
    rank_local: list[str] = []
    expect: list[str] = []
    strict: bool = False
    silence: list[str] = []
    promote: list[str] = []
    require: list[str] = []  # families that must be checked
    own_checks: list[str] = []  # the families of the user's own checks, without which it cannot pass
    parity: bool = False
    tolerance: float | None = None
    resume: int | None = None  # the step that is made again from a checkpoint
    attempt: Annotated[int, Meta(ge=0, le=_MAX_ATTEMPTS)] = 0  # the latest; the other fields describe it
    every: int = 1  # a watched script is checked at every so many steps
    light: bool = False  # most steps read only a share of the rows
    max_steps: int | None = None  # a watched script is stopped after so many
    warn_after: float | None = None  # seconds without an event, after which a watched script's stall is reported
    nodes: int = 1
    agents: list[str] = []  # the torchrun agents that have taken part, by which a restart is recognised
    job: str | None = None  # the Slurm job, and how often it had been requeued
    requeues: int = 0


Cause = Literal[
    "itself",  # the process ended without a signal from the supervisor
    "peer",  # another rank had failed
    "stall",
    "suspended",  # at a stall, something outside had stopped this process
    "interrupt",  # the supervisor was told to stop
    "fail-fast",  # a check had found an error, under --fail-fast
    "max-steps",  # every rank had completed the steps of --max-steps
]


class Ending(Struct, kw_only=True):
    """How a rank's process ended."""

    format: int = FORMAT
    run_id: str
    cause: Cause
    status: int  # the exit status, or minus the signal's number
    time: float
    parent: bool = False  # it is the end of the process that started the ranks, which had all ended well
