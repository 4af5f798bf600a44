"""Reads overrides, in Hydra's own grammar, into a `Request`."""

from functools import lru_cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from rig.config import limits
from rig.config.library import Library
from rig.config.request import Assignment, Request, check_key
from rig.config.schema import KEYS
from rig.config.spelling import nearest
from rig.errors import UsageError, prefixed

# Hydra's grammar would turn the folder `1.10` into 1.1, and refuses `~`, brackets and most of Unicode.
_TEXT_KEYS = ("out", "description", "hunt_case", "slurm.setup", "slurm.constraint")
_PARSER = OverridesParser.create()


def parse(arguments: list[str], library: Library) -> Request:
    request = Request(library)
    for argument in arguments:
        override, value = _parse_one(argument, library)
        key = override.key_or_group
        if override.package is not None:
            raise UsageError(f"{argument}: a package (@{override.package}) cannot be set on the command line.")
        if override.is_delete():
            request.assign(Assignment(key, None, "delete"))
        elif _is_group(key, value, library):
            request.choose(key, value)
        else:
            adds = override.is_add() or override.is_force_add() or key.startswith("slurm.")
            request.assign(Assignment(key, value, "add" if adds else "set"))
        if key != "out":
            request.arguments.append(argument)
    return request


@lru_cache(maxsize=1024)
def read_override(argument: str) -> Override:
    """Cached, since a sweep parses the same few arguments for each of its cells."""
    key = argument.partition("=")[0]
    with prefixed(f"the override of {key[:60]}: "):
        if key.count(".") >= limits.MAX_DEPTH:
            raise limits.Exceeded(limits.TOO_DEEP)
        limits.check_brackets(argument)
    return _PARSER.parse_overrides([argument])[0]


def _is_group(key: str, value: object, library: Library) -> bool:
    if key == "workload":
        return not isinstance(value, dict)
    return key == "scenario" or (key not in KEYS and bool(library.names(key)))


def _parse_one(argument: str, library: Library) -> tuple[Override, Any]:
    if argument.encode(errors="replace").decode() != argument:
        raise UsageError(f"the override {argument!a} is not UTF-8. Rename what it names, or link to it.")
    key, equals, text = argument.partition("=")
    if not key.strip("+~") or not (equals or argument.startswith("~")):
        scenario = nearest(argument, library.names("scenario"))
        hint = f"Did you mean +scenario={scenario}?" if scenario else "See `rig --help`."
        raise UsageError(f"{argument!r} is neither a command (those come first) nor an override, key=value. {hint}")
    try:
        override = read_override(argument)
        return override, _value(argument, override)
    except HydraException:
        is_text = key.lstrip("+") in _TEXT_KEYS or key.lstrip("+").startswith("slurm.options.")
        if is_text and not text.startswith(("'", '"', "[") if "slurm.setup" in key else ("'", '"')):
            return read_override(f"{key.lstrip('+')}="), text
    if key.strip("+~ ") != "scenario":
        check_key(key.strip("+~ "))
    raise UsageError(
        f"cannot parse the override {argument!r}. Write key=value or key=[a,b] without spaces, "
        f"and quote a value that has special characters twice, for Hydra and the shell: \"{key.strip()}='...'\"."
    )


def _value(argument: str, override: Override) -> Any:
    key, _, text = argument.partition("=")
    if override.is_sweep_override():
        if override.key_or_group.startswith("slurm.") and override.key_or_group != "slurm.setup":
            return text  # Slurm's own list, as in slurm.partition=short,long
        may_be_list = "." in key or override.key_or_group in ("expect", "silence", "promote", "check")
        hint = f" For a list, type '{key}=[{text}]'." if may_be_list and "(" not in text else ""
        raise UsageError(f"{argument} names several values, and a run takes one. For a sweep, add --multirun.{hint}")
    value = override.value()
    if override.key_or_group in (*_TEXT_KEYS, "scenario") and isinstance(value, bool | int | float):
        return text
    return value
