"""What `@pytest.mark.distributed` says."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from rig.errors import UsageError

if TYPE_CHECKING:
    import torch

NAME = "distributed"
ALIAS = "rig_distributed"  # always the rig's
_SIGNATURE = "(world_size=2, device='auto', backend='gloo', checks=False, timeout=None, require=())"
HELP = (
    f"{NAME}{_SIGNATURE}: run the test on every rank of a fresh process group. A list for world_size, device or "
    "backend makes one test for each entry.",
    f"{ALIAS}{_SIGNATURE}: the same as the rig's `{NAME}`, for a project that has a marker of that name.",
)
EMULATED = ("rig.emulated", True)  # a user property, and so a part of the JUnit report

_CHOICES = {"device": ("auto", "cuda", "virtual", "cpu"), "backend": ("gloo", "nccl")}
_AXES = ("world_size", "device", "backend")
_POLICY_KEYS = ("expect", "silence", "promote", "strict", "check")


class Place(NamedTuple):
    rank: int
    world_size: int
    device: "torch.device"


PLACE = pytest.StashKey[Place]()  # set in a rank
SECOND_SESSION = pytest.StashKey[bool]()  # set in a rank, and in the process that ranks are forked from


@dataclass(frozen=True)
class Options:
    world_size: int = 2
    device: str = "auto"
    backend: str = "gloo"
    checks: bool | dict[str, Any] = False
    timeout: float | None = None
    require: str | Sequence[str] = ()
    check: Sequence[str] = ()  # given within `checks`

    @property
    def checked(self) -> bool:
        return self.checks is not False

    @property
    def policy(self) -> dict[str, Any]:
        return (
            {key: each for key, each in self.checks.items() if key != "check"} if isinstance(self.checks, dict) else {}
        )

    @property
    def families(self) -> list[str]:
        """Those that `require` names."""
        from rig.config import settings

        return settings.families("require", list(self.require) if isinstance(self.require, tuple) else self.require)


OPTIONS = tuple(field.name for field in fields(Options) if field.name != "check")


def parametrize(metafunc: pytest.Metafunc, marks: Sequence[pytest.Mark]) -> None:
    chosen = given(marks)
    for axis in _AXES:
        if isinstance(chosen.get(axis), list | tuple | range) and chosen[axis]:
            # Under a name of its own, since a project may have a fixture called `device`.
            metafunc.fixturenames.append(f"rig_{axis}")
            metafunc.parametrize(f"rig_{axis}", chosen[axis])


def options(item: pytest.Item, marks: Sequence[pytest.Mark]) -> Options:
    """The settings of one test. Raises `UsageError` for any that make no sense."""
    if any(len(mark.args) + ("world_size" in mark.kwargs) > 1 for mark in marks):
        raise UsageError("only world_size may be given without its name, and only once.")
    chosen = given(marks)
    for key in chosen.keys() - OPTIONS:
        raise UsageError(f"there is no option {key!r}. The options: {', '.join(OPTIONS)}.")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    chosen |= {axis: parameters[f"rig_{axis}"] for axis in _AXES if f"rig_{axis}" in parameters}
    if "world_size" in parameters:
        size = parameters["world_size"]
        if chosen.setdefault("world_size", size) != size:
            raise UsageError(f"world_size is {chosen['world_size']!r} here and {size!r} in parametrize. Drop one.")
    return _validated(Options(**chosen))


def names(item: pytest.Item) -> tuple[str, ...]:
    """What finds a test within its module. A node id will not do, since plugins rewrite it."""
    return tuple(node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item))


def given(marks: Sequence[pytest.Mark]) -> dict[str, Any]:
    """The marks of the function, the class and the module together; the first wins."""
    merged: dict[str, Any] = {}
    for mark in reversed(marks):
        merged |= dict(zip(("world_size",), mark.args, strict=False)) | dict(mark.kwargs)
    return merged


def _validated(chosen: Options) -> Options:
    from rig.config import settings
    from rig.launch.local import MAX_WORLD_SIZE

    if type(chosen.world_size) is not int or not 1 <= chosen.world_size <= MAX_WORLD_SIZE:
        raise UsageError(
            f"world_size is a number from 1 to {MAX_WORLD_SIZE}, not {chosen.world_size!r}. "
            "A list of them works wherever parametrize does."
        )
    for key, choices in _CHOICES.items():
        if getattr(chosen, key) not in choices:
            raise UsageError(f"{key} is one of {', '.join(choices)}, not {getattr(chosen, key)!r}.")
    if (chosen.device, chosen.backend) == ("cpu", "nccl"):
        raise UsageError("backend='nccl' needs GPUs. Use device='virtual' or backend='gloo'.")
    if chosen.timeout is not None and not (type(chosen.timeout) in (int, float) and chosen.timeout > 0):
        raise UsageError(f"timeout is a positive number of seconds, not {chosen.timeout!r}.")
    if not isinstance(chosen.checks, bool | dict) or chosen.policy.keys() - _POLICY_KEYS:
        raise UsageError(f"checks is True, False or a dict of {', '.join(_POLICY_KEYS)}, not {chosen.checks!r}.")
    if isinstance(chosen.checks, dict):
        chosen = replace(chosen, check=settings.modules("check", chosen.checks.get("check")))
    if chosen.checked:
        _validate_policy(chosen)
    if chosen.families and not chosen.checked:
        raise UsageError("require needs checks=True.")
    return chosen


def _validate_policy(chosen: Options) -> None:
    from rig.checks import registry

    keys = chosen.policy
    lists = {key: keys.get(key, []) for key in _POLICY_KEYS if key not in ("strict", "check")}
    for key, codes in lists.items():
        if not isinstance(codes, list) or not all(isinstance(code, str) for code in codes):
            raise UsageError(f"{key} is a list of finding codes, not {codes!r}.")
    if not isinstance(keys.get("strict", False), bool):
        raise UsageError(f"strict is True or False, not {keys['strict']!r}.")
    registry.load(chosen.check).validate(**lists, require=chosen.families)
