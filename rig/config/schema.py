"""The settings of one run. Ranks unpickle this, so it imports neither Hydra nor torch."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

Strategy = Literal["single", "dp", "ddp"]
Device = Literal["auto", "cuda", "virtual", "cpu"]
Backend = Literal["auto", "gloo", "nccl"]
Dtype = Literal["fp32", "bf16", "fp16"]
Launcher = Literal["local", "torchrun", "slurm"]

MAX_WORLD_SIZE = 1024
MAX_SEED = 2**32 - 1  # The largest that numpy.random.seed takes.


@dataclass(frozen=True)
class Slurm:
    """The keys under `slurm`."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str | None = None
    nodes: int | None = None
    gpus: str | None = None
    cpus_per_task: int | None = None
    mem: str | None = None
    constraint: str | None = None
    throttle: int | None = None
    setup: list[str] = field(default_factory=list)
    options: dict[str, str | bool] = field(default_factory=dict)
    dry_run: bool = False
    wait: bool = False


@dataclass(frozen=True)
class Config:
    """Plain, validated, resolved values. configs/config.yaml says what each key means."""

    workload: dict[str, Any] = field(default_factory=dict)
    """`_target_` and the constructor's arguments. Empty when `rig.run` was given an instance."""

    strategy: Strategy = "ddp"
    world_size: int = 2
    device: Device = "auto"
    backend: Backend = "auto"
    dtype: Dtype = "fp32"
    autocast: bool = False
    launcher: Launcher = "local"
    steps: int = 10
    seed: int = 0
    timeout: float = 60.0
    out: str | None = None
    expect: list[str] = field(default_factory=list)
    strict: bool = False
    silence: list[str] = field(default_factory=list)
    promote: list[str] = field(default_factory=list)
    require: list[str] = field(default_factory=list)
    check: list[str] = field(default_factory=list)
    parity: bool = True
    tolerance: float | None = None
    resume: int | None = None
    hunt: bool = False
    hunt_case: str | None = None
    description: str = ""
    slurm: dict[str, Any] = field(default_factory=lambda: asdict(Slurm()))

    scenario: str | None = field(default=None, metadata={"key": False})
    """The name of the scenario that was chosen."""

    explicit: frozenset[str] = field(default=frozenset(), metadata={"key": False})
    """The top-level keys that were set on the command line or as keywords."""

    overrides: tuple[str, ...] = field(default=(), metadata={"key": False})
    """The command-line arguments that repeat the run, without `out=` and not quoted for a shell."""

    unresolved_workload: dict[str, Any] | None = field(default=None, compare=False, metadata={"key": False})
    """`workload` with its references, if it has any."""

    out_is_timed: bool = field(default=False, metadata={"key": False})
    """`out` refers to the clock, so each process of a launch has its own idea of it."""

    @property
    def ranks(self) -> int:
        """The number of processes."""
        return self.world_size if self.strategy == "ddp" else 1

    def values(self) -> dict[str, Any]:
        """The keys that users can set, with their values."""
        return {key: getattr(self, key) for key in KEYS}


KEYS = tuple(entry.name for entry in fields(Config) if entry.metadata.get("key", True))
SLURM_KEYS = tuple(entry.name for entry in fields(Slurm))
