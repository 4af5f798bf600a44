"""Merges the sources of values in order: the defaults, then files, then the caller's own."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from rig.config.request import Assignment
from rig.config.schema import Config
from rig.config.spelling import unknown
from rig.errors import UsageError


def merge(under: Any, over: Any) -> Any:
    """Merge as Hydra does, except that a changed `_target_` inherits no arguments: they were for another class."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    if "_target_" in under and over.get("_target_", under["_target_"]) != under["_target_"]:
        return over
    return under | {key: merge(under.get(key), value) for key, value in over.items()}


def apply(values: dict[str, Any], assignments: Iterable[Assignment]) -> dict[str, Any]:
    values = deepcopy(values)
    # A new `_target_` clears the arguments, so it goes first wherever it was typed.
    for assignment in sorted(assignments, key=lambda assignment: not _sets_target(assignment)):
        if "." in assignment.key:
            _assign_argument(values, assignment)
        elif assignment.action == "delete":
            values[assignment.key] = getattr(Config(), assignment.key)
        else:
            values[assignment.key] = merge(values[assignment.key], assignment.value)
    return values


def _sets_target(assignment: Assignment) -> bool:
    value = assignment.value
    return assignment.key.endswith("._target_") or (isinstance(value, dict) and "_target_" in value)


def _assign_argument(values: dict[str, Any], assignment: Assignment) -> None:
    *parents, last = assignment.key.split(".")
    node: Any = values
    for name in parents:
        slot = _slot(node, name, assignment)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    slot = _slot(node, last, assignment)
    if assignment.action == "delete":
        node.pop(slot)
    elif isinstance(node, list):
        node[int(slot)] = merge(node[int(slot)], assignment.value)
    else:
        merged = merge(dict(node), {slot: assignment.value})
        node.clear()
        node.update(merged)


def _slot(node: Any, name: str, assignment: Assignment) -> Any:
    """The index or key that one part of a dotted key stands for."""
    key = assignment.key
    if isinstance(node, list):
        if not (name.isdecimal() and int(name) < len(node)):
            raise UsageError(f"cannot set {key}: {name!r} is not an index into a list of {len(node)}.")
        return int(name)
    if not isinstance(node, dict):
        raise UsageError(f"cannot set {key}: the value {node!r} has no {name!r} under it.")
    known = {str(slot): slot for slot in node}
    if name in known or assignment.action == "add" or (name == "_target_" and assignment.action == "set"):
        return known.get(name, name)
    message = unknown("argument", name, known or ["_target_"])
    if assignment.action == "delete":
        raise UsageError(f"cannot delete {key}: {message}")
    raise UsageError(f"cannot set {key}: {message} To add one that the config lacks, type +{key}=...")
