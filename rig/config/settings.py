"""The settings that scenarios, watched scripts and the pytest marker share, and the validation of any setting.

A setting's annotation gives its type and range. `convert` applies it, and names the setting in the error.
"""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from rig.config.spelling import unknown
from rig.errors import UsageError

MAX_LOCAL_RANKS = 64  # on one machine

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def rule(wanted: str, normalise: Callable[[Any], Any] = lambda value: value, **limits: Any) -> msgspec.Meta:
    """`wanted` completes "KEY must be ...". `normalise` runs first, and may raise TypeError to refuse the value."""
    return msgspec.Meta(description=wanted, extra={"normalise": normalise}, **limits)


def whole(low: int, high: int | None = None) -> msgspec.Meta:
    return rule("a whole number " + (f"from {low} to {high}" if high else f"of at least {low}"), ge=low, le=high)


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _codes(value: Any) -> list[str]:
    return [":".join(map(str.strip, str.split(entry, ":", 1))) for entry in as_list(value)]


def _families(value: Any) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for entry in as_list(value) for name in str(entry).split(",")))


def _modules(value: Any) -> list[str]:
    """Paths become absolute, since a script or a Slurm job may change its directory."""
    names = [os.fsdecode(entry).strip() for entry in as_list(value)]
    return [str(Path(os.path.expanduser(name)).absolute()) if name.endswith(".py") else name for name in names]  # noqa: PTH111


Device = Literal["auto", "cuda", "virtual", "cpu"]
LocalRanks = Annotated[int, whole(1, MAX_LOCAL_RANKS)]
Seconds = Annotated[float, rule("a number of seconds that is finite and above 0", gt=0, le=sys.float_info.max)]
SecondsOrInfinity = Annotated[float, rule("a number of seconds above 0", gt=0)]
Families = Annotated[list[str], rule("a list of families", _families)]
Patterns = Annotated[list[str], rule("a list of CODE or CODE:TENSOR patterns (no space after the colon)", _codes)]
_Name = Annotated[str, msgspec.Meta(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Which checks run, and how their findings count. The registry of checks validates the codes and families."""

    expect: Annotated[list[str], rule("a list of codes", _codes)] = field(default_factory=list)
    strict: bool = False
    silence: Patterns = field(default_factory=list)
    promote: Patterns = field(default_factory=list)
    require: Families = field(default_factory=list)
    check: Annotated[list[_Name], rule("a list of dotted names or .py paths", _modules)] = field(default_factory=list)


def convert(
    kind: type, values: Mapping[str, Any], name: Callable[[str], str] = str, *, from_text: bool = False
) -> dict[str, Any]:
    """Validate `values` as fields of the dataclass `kind`. `name` spells a key as the user typed it.

    `from_text` also accepts `yes`, `DDP`, `1e3` and `"10"`, which YAML files and `${oc.env:NAME}` give.
    """
    return {key: convert_value(name(key), value, _hints(kind)[key], from_text) for key, value in values.items()}


def wrong(key: str, wanted: str, value: object) -> UsageError:
    shown = "empty" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
    return UsageError(f"{key} must be {wanted}, but is {shown}.")


@cache
def _hints(kind: type) -> dict[str, Any]:
    # The pytest marker imports this module late, and so names its types as "settings.Device".
    return get_type_hints(kind, localns={"settings": sys.modules[__name__]}, include_extras=True)


def convert_value(key: str, given: object, hint: Any, from_text: bool = False) -> Any:
    if type(None) in get_args(hint):
        return None if given is None else convert_value(key, given, get_args(hint)[0], from_text)
    base, meta = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
    try:
        value = _from_text(given, base) if from_text else given
        return msgspec.convert(meta.extra["normalise"](value) if meta else value, hint)
    except (msgspec.ValidationError, TypeError, UnicodeError):
        if meta or hint is bool:
            raise wrong(key, meta.description if meta else "true or false", given) from None
        if isinstance(given, str):
            raise UsageError(unknown(key, given, get_args(hint))) from None
        raise wrong(key, f"one of {', '.join(get_args(hint))}", given) from None


def _from_text(value: Any, kind: Any) -> Any:
    if kind in (int, float) and type(value) in (int, float, str):
        with suppress(ValueError, OverflowError):
            return int(number) if (number := float(value)).is_integer() else number
    if isinstance(value, str) and kind is bool:
        return _TRUTH.get(value.strip().lower(), value)
    return value.strip().lower() if isinstance(value, str) and get_origin(kind) is Literal else value
