"""The results of the reference runs. Like the events, these types are part of the journal's format."""

from typing import Literal

from msgspec import field

from rig.store.events import Event, Record
from rig.store.parity import Mismatch
from rig.store.report import ModuleErrors

Reference = Literal["exact twin", "shard replay", "global batch", "optimizer replay"]


class Difference(Record, kw_only=True):
    """How far a tensor is from its reference. `error` and `threshold` are relative to the reference's norm."""

    tensor: str | None
    error: float
    threshold: float
    scale: float | None = None  # the factor on the reference that explains nearly all of the error
    rows: list[int] = field(default_factory=list)  # the worst first
    lost_rows: list[int] = field(default_factory=list)  # zero here, and not in the reference
    worst: tuple[float, float] | None = None  # the worst entry, and the reference's
    what: str = "gradient"
    terms: int = 0  # how many were summed into the worst row
    dtype: str | None = None
    where: str | None = None

    @property
    def exceeds(self) -> bool:
        return self.error > self.threshold or bool(self.lost_rows)


class Compared(Event, kw_only=True):
    """The comparison of one step with one reference."""

    reference: Reference
    tensors: int  # those that were not all zero on both sides
    differences: list[Difference] = field(default_factory=list)  # those beyond their thresholds, or else the closest
    sharding: Literal["dropped", "repeated"] | None = None  # what the shards do to samples of the global batch
    hooked: bool = False  # DDP has a communication hook of the user's
    pairs_samples: bool = False  # the loss relates the samples of a batch to each other
    modules: list[ModuleErrors] = field(default_factory=list)  # at the first step, and at the first that differs
    mismatch: Mismatch | None = None  # the first wrong module


class Lost(Record, kw_only=True):
    """Something that a loaded checkpoint did not restore."""

    name: str
    kind: Literal["weights", "attribute", "optimizer", "setting", "scheduler", "object", "value", "gradient"]
    what: str
    trained: bool = False  # training is sure to depend on it


RESHARDING = "the resume at another world size"  # what an `Unchecked` event calls it


class Resumed(Event, kw_only=True):
    """New objects loaded a checkpoint and repeated this step."""

    compared: int
    lost: list[Lost] = field(default_factory=list)
    difference: Difference | None = None
    world_sizes: tuple[int, int] | None = None  # that saved and that loaded, if they differ; no step was repeated then


class Rewritten(Event, kw_only=True):
    """A hunt's case changed the ids of this lookup module."""

    table: str
    bags: bool = False
    padded: bool = False
