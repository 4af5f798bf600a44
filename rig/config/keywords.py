"""Reads the keywords of `rig.run` into a `Request`, without Hydra."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rig.config.interpolation import escape
from rig.config.library import Library
from rig.config.request import Assignment, Request
from rig.config.settings import as_list
from rig.config.spelling import nearest
from rig.config.validation import plain
from rig.errors import UsageError

_BARE_WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w./:*-]*", re.IGNORECASE | re.ASCII)


def parse(keywords: Mapping[str, Any]) -> Request:
    request = Request(Library(_config_dirs(keywords.get("config_dir"))))
    for key, given in keywords.items():
        if key == "config_dir" or (key in ("scenario", "workload") and given is None):
            continue
        if nearest(key, ["config_dir"]):
            raise UsageError(f"unknown key {key!r}. Did you mean 'config_dir'?")
        # Keywords are literal: Python has its own ways to refer to another value.
        value = escape(plain(key, given))
        if key == "scenario" or (key == "workload" and isinstance(value, str)):
            request.choose(key, value)
            request.arguments.append(f"+{key}={_spell(request.choices[key])}")
            continue
        request.assign(Assignment(key, value, "add"))
        if key == "workload" and isinstance(value, dict):
            request.arguments += [argument(f"workload.{name}", item) for name, item in value.items()]
        elif key != "out":
            request.arguments.append(argument(key, value))
    return request


def _config_dirs(given: object) -> list[Any]:
    folders = as_list(given)
    if not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise UsageError(f"config_dir must be a folder's path or a list of them, but is {given!r}.")
    return folders


def argument(key: str, value: object) -> str:
    plus = "+" if "." in key and key != "workload._target_" else ""
    return f"{plus}{key}={_spell(value)}"


def _spell(value: object) -> str:
    """`value` in Hydra's override grammar."""
    if value is None:
        return "null"
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_spell(item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return str(value).lower()
    if _BARE_WORD.fullmatch(value):
        return value
    # Inside quotes, a backslash needs doubling only where a quote follows it.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + (match[2] and '\\"'), value) + '"'
