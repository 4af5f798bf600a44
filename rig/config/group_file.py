"""Validates a file of a config group before Hydra merges it, so that errors can name the file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.config import yaml_file
from rig.config.request import check_key
from rig.config.yaml_file import YamlFile
from rig.errors import UsageError, prefixed

GLOBAL = "_global_"


def read(path: Path, group: str) -> YamlFile:
    """A scenario's keys are top-level ones, whether or not it says `# @package _global_`."""
    file = yaml_file.read(path)
    with prefixed(f"{path}: "):
        if group == "scenario":
            if file.package not in (None, GLOBAL):
                raise UsageError(f"a scenario's package must be {GLOBAL}, not {file.package}.")
            file = replace(file, package=GLOBAL)
        if file.package == GLOBAL:
            _check_top_level(file.content)
        if "defaults" in file.content:
            file.content["defaults"] = _defaults(file.content["defaults"], group)
    return file


def _check_top_level(content: dict[str, Any]) -> None:
    for key in content:
        if key == "scenario":
            raise UsageError("scenario is not a key. To extend another, write `defaults: [NAME, _self_]`.")
        if str(key).startswith("workload."):
            raise UsageError(f"YAML has no dotted keys. Indent `{key.partition('.')[2]}:` under `workload:`.")
        if key != "defaults":
            check_key(key)
    if not isinstance(content.get("workload", {}), dict):
        raise UsageError(
            "workload must hold _target_ and the constructor's arguments, indented under it. "
            "To use a file of the workload group, write `defaults: [{/workload: NAME}, _self_]`."
        )


def _defaults(entries: object, group: str) -> list[Any]:
    if not isinstance(entries, list):
        raise UsageError("defaults must be a list, such as `defaults: [{/workload: NAME}, _self_]`.")
    return [_entry(entry) for entry in entries] if group == "scenario" else entries


def _entry(entry: Any) -> Any:
    """Accept the spellings that can mean only one thing, but that Hydra would look for under scenario/."""
    if not isinstance(entry, dict) or len(entry) != 1:
        return entry
    ((key, name),) = entry.items()
    if key in ("scenario", "/scenario") and isinstance(name, str):
        return f"/scenario/{name}"
    if key in ("workload", "override workload"):
        return {key.replace("workload", "/workload"): name}
    return entry
