"""The settings of one run. Ranks unpickle this, so it imports neither Hydra nor torch."""

import os
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, Literal

from rig.config.settings import Device, Policy, Seconds, as_list, rule, whole

Strategy = Literal["single", "dp", "ddp", "fsdp", "torchrec"]
Backend = Literal["auto", "gloo", "nccl"]
Dtype = Literal["fp32", "bf16", "fp16"]
Launcher = Literal["local", "torchrun", "slurm"]

SHARDED = ("fsdp", "torchrec")
DISTRIBUTED = ("ddp", *SHARDED)  # the strategies with one process for each rank
MAX_WORLD_SIZE = 1024
MAX_SEED = 2**32 - 1  # The largest that numpy.random.seed takes.


def _text(value: object) -> str:
    """A number counts as text, since YAML reads a partition named 2024 as one."""
    if value is None or isinstance(value, bool | list | dict) or not str(value).strip() or "\0" in str(value):
        raise TypeError
    return str(value)


def _form(wanted: str, pattern: str) -> object:
    return rule(wanted, _text, pattern=rf"(?i)\A({pattern})\Z")


def _one_line(value: object) -> object:
    return value if isinstance(value, list | dict) else "" if value is None else " ".join(str(value).split())


def _folder(value: Any) -> str:
    return _text(os.path.expanduser(os.fsdecode(value)))  # noqa: PTH111 - Path.expanduser raises on `~draft`.


Text = Annotated[str, rule("text or a number (in quotes, if it holds a comma)", _text)]
_Count = Annotated[int, whole(1)]
_Time = Annotated[str, _form("minutes, or [DAYS-]HOURS:MINUTES:SECONDS", r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite")]
_Gpus = Annotated[str, _form("a count, a type or both, as in 4, a100 or a100:4", r"\w[\w.+-]*(:\d+)?")]
_Lines = Annotated[list[str], rule("a list of shell lines", lambda value: [_text(line) for line in as_list(value)])]
_Folder = Annotated[str, rule("a folder's path (in quotes, if it looks like a number), or null for a new one", _folder)]
_Arguments = Annotated[dict[Any, Any], rule("a mapping of _target_ and the constructor's arguments")]
_Mapping = Annotated[dict[Any, Any], rule("a mapping, set as in slurm.partition=gpu or slurm.options.exclusive=true")]


@dataclass(frozen=True)
class Slurm:
    """The keys under `slurm`."""

    partition: Text | None = None
    account: Text | None = None
    qos: Text | None = None
    time: _Time | None = None
    nodes: _Count | None = None
    gpus: _Gpus | None = None
    cpus_per_task: _Count | None = None
    mem: Annotated[str, _form("a size, as in 16G", r"\d+([KMGT]B?)?")] | None = None
    constraint: Text | None = None
    throttle: _Count | None = None
    setup: _Lines = field(default_factory=list)
    options: _Mapping = field(default_factory=dict)
    dry_run: bool = False
    wait: bool = False


@dataclass(frozen=True)
class Config(Policy):
    """Plain, validated, resolved values. configs/config.yaml says what each key means."""

    workload: _Arguments = field(default_factory=dict)
    """Empty when `rig.run` was given an instance."""

    strategy: Strategy = "ddp"
    world_size: Annotated[int, whole(1, MAX_WORLD_SIZE)] = 2
    device: Device = "auto"
    backend: Backend = "auto"
    dtype: Dtype = "fp32"
    autocast: bool = False
    launcher: Launcher = "local"
    steps: _Count = 10
    seed: Annotated[int, whole(0, MAX_SEED)] = 0
    timeout: Seconds = 60.0
    out: _Folder | None = None
    light: bool = False
    parity: bool = True
    tolerance: Annotated[float, rule("a relative error from 0 to below 1", ge=0, lt=1)] | None = None
    resume: _Count | None = None
    resume_world_size: _Count | None = None
    hunt: bool = False
    hunt_case: Annotated[str, rule("a case that a hunt found", str)] | None = None
    description: Annotated[str, rule("one line of text (in quotes, if it holds a colon or brackets)", _one_line)] = ""
    slurm: _Mapping = field(default_factory=lambda: asdict(Slurm()))

    scenario: str | None = field(default=None, metadata={"key": False})
    """The name of the scenario that was chosen."""

    explicit: frozenset[str] = field(default=frozenset(), metadata={"key": False})
    """The top-level keys that were set on the command line or as keywords."""

    overrides: tuple[str, ...] = field(default=(), metadata={"key": False})
    """The command-line arguments that repeat the run, without `out=` and not quoted for a shell."""

    unresolved_workload: dict[str, Any] | None = field(default=None, compare=False, metadata={"key": False})
    """`workload` with its references, if it has any."""

    out_is_timed: bool = field(default=False, metadata={"key": False})
    """`out` refers to the clock, so its value differs between the processes of a launch."""

    @property
    def distributed(self) -> bool:
        return self.strategy in DISTRIBUTED

    @property
    def ranks(self) -> int:
        """The number of processes."""
        return self.world_size if self.distributed else 1

    def values(self) -> dict[str, Any]:
        """The keys that users can set, with their values."""
        return {key: getattr(self, key) for key in KEYS}


_FIELDS = sorted(fields(Config), key=lambda entry: bool(entry.kw_only))  # those of Policy come last
KEYS = tuple(entry.name for entry in _FIELDS if entry.metadata.get("key", True))
SLURM_KEYS = tuple(entry.name for entry in fields(Slurm))
