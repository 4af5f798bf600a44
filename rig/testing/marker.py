"""Reads and validates the options of `@pytest.mark.distributed`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pytest

from rig.errors import UsageError

if TYPE_CHECKING:
    import torch

    from rig.config import settings

NAME = "distributed"
ALIAS = "rig_distributed"  # always the rig's
_SIGNATURE = "(world_size=2, device='auto', backend='gloo', checks=False, timeout=None, require=())"
HELP = (
    f"{NAME}{_SIGNATURE}: run the test on every rank of a fresh process group. A list for world_size, device or "
    "backend makes one test for each entry.",
    f"{ALIAS}{_SIGNATURE}: the same as the rig's `{NAME}`, for a project that has a marker of that name.",
)
EMULATED = ("rig.emulated", True)  # a user property, and so a part of the JUnit report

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
    """The types are in quotes, since a session that has no distributed test must not import msgspec."""

    world_size: "settings.LocalRanks" = 2
    device: "settings.Device" = "auto"
    backend: Literal["gloo", "nccl"] = "gloo"
    timeout: "settings.SecondsOrInfinity | None" = None
    require: "settings.Families" = field(default_factory=list)
    checked: bool = False
    check: list[str] = field(default_factory=list)
    policy: dict[str, Any] = field(default_factory=dict)
    """The entries of `checks` other than `check`."""


OPTIONS = ("world_size", "device", "backend", "checks", "timeout", "require")


def parametrize(metafunc: pytest.Metafunc, marks: Sequence[pytest.Mark]) -> None:
    chosen = given(marks)
    for axis in _AXES:
        if isinstance(chosen.get(axis), list | tuple | range) and chosen[axis]:
            # Under a name of its own, since a project may have a fixture called `device`.
            metafunc.fixturenames.append(f"rig_{axis}")
            metafunc.parametrize(f"rig_{axis}", chosen[axis])


def options(item: pytest.Item, marks: Sequence[pytest.Mark]) -> Options:
    """The settings of one test. Raises `UsageError` for an invalid one."""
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
    return _validated(chosen)


def names(item: pytest.Item) -> tuple[str, ...]:
    """Identifies a test within its module. A node id cannot, since plugins rewrite it."""
    return tuple(node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item))


def given(marks: Sequence[pytest.Mark]) -> dict[str, Any]:
    """Merges the marks of the function, the class and the module. The innermost mark wins."""
    merged: dict[str, Any] = {}
    for mark in reversed(marks):
        merged |= dict(zip(("world_size",), mark.args, strict=False)) | dict(mark.kwargs)
    return merged


def _validated(chosen: dict[str, Any]) -> Options:
    from rig.checks import registry
    from rig.config.settings import Policy, convert, wrong

    for axis in (each for each in _AXES if isinstance(chosen.get(each), list | tuple | range)):
        raise wrong(axis, "one value, or a non-empty list in a test that parametrize can handle", chosen[axis])
    checks = chosen.pop("checks", False)
    entries = {} if isinstance(checks, bool) else checks
    if not isinstance(entries, dict) or entries.keys() - _POLICY_KEYS:
        raise wrong("checks", f"True, False or a dict of {', '.join(_POLICY_KEYS)}", checks)
    policy = convert(Policy, entries)
    result = Options(
        **convert(Options, chosen), checked=checks is not False, check=policy.pop("check", []), policy=policy
    )
    if (result.device, result.backend) == ("cpu", "nccl"):
        raise UsageError("backend='nccl' needs GPUs. Use device='virtual' or backend='gloo'.")
    if result.checked:
        codes = {key: value for key, value in policy.items() if key != "strict"}
        registry.load(result.check).validate(**codes, require=result.require)
    elif result.require:
        raise UsageError("require needs checks=True.")
    return result
