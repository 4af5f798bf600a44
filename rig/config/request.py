"""The parsed overrides of a command line, or keywords of `rig.run`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rig.config.library import Library, without_suffix
from rig.config.schema import KEYS
from rig.config.spelling import unknown
from rig.config.validation import check_slurm_key
from rig.errors import UsageError


@dataclass(frozen=True)
class Assignment:
    key: str
    """Dotted, as in `workload.dim`."""
    value: Any
    action: Literal["set", "add", "delete"]
    """Only `add` may introduce an argument that the workload's config lacks."""


@dataclass
class Request:
    library: Library
    choices: dict[str, str] = field(default_factory=dict)
    """The file chosen from each config group."""
    assignments: list[Assignment] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    """The same, as command-line arguments."""

    def choose(self, group: str, name: object) -> None:
        if isinstance(name, list | tuple):
            raise UsageError(f"{group} takes one name, but got {len(name)}. For a sweep, use --multirun.")
        name = without_suffix(str(name))
        self.library.require(group, name)
        if self.choices.setdefault(group, name) != name:
            raise UsageError(f"{group} is given twice, as {self.choices[group]} and as {name}. Choose one.")

    def assign(self, assignment: Assignment) -> None:
        check_key(assignment.key)
        self.assignments.append(assignment)

    @property
    def explicit(self) -> frozenset[str]:
        keys = {assignment.key.partition(".")[0] for assignment in self.assignments}
        return frozenset(keys | (self.choices.keys() & KEYS))


def check_key(key: object) -> None:
    """Refuse a key, dotted or not, that the rig would not read."""
    top, dot, rest = str(key).partition(".")
    if top.partition("/")[0] == "hydra":
        raise UsageError(f"{key} has no effect: the rig does not use Hydra's own settings. The run's folder is `out`.")
    if top == "_target_":
        raise UsageError("_target_ belongs under workload, as workload._target_.")
    if top not in KEYS:
        choices = [name for name in ("scenario", *KEYS) if name != top]
        raise UsageError(f"{unknown('key', key, choices)} A workload's arguments go under workload.")
    if dot and top == "slurm":
        check_slurm_key(rest.partition(".")[0])
    elif dot and top != "workload":
        raise UsageError(f"unknown key {key!r}: {top} has no keys under it. Set {top} as a whole.")
