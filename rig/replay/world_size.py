"""Finds variables that store the world size. With one, a reference process still acts as one of several ranks."""

import re
from dataclasses import replace
from typing import Any

from rig.training.randomness import State
from rig.training.setup import Training

_NAMES = re.compile(r"world|(ranks|replicas|gpus|devices|proc\w*)$|^ws$", re.IGNORECASE)


def find_variable(copy: Training, global_state: State, world_size: int) -> str | None:
    attributes = [item for namespace in _namespaces(copy) for item in namespace.items()]
    variables = [(name, value) for (_, name), value in global_state.numbers.items()]
    return next((name for name, value in (*attributes, *variables) if _matches(name, value, world_size)), None)


def reset_variables(copy: Training, global_state: State, world_size: int) -> State:
    """Set all such variables to 1: in the copy, and in the state that is returned."""
    for namespace in _namespaces(copy):
        namespace.update({name: 1 for name, value in namespace.items() if _matches(name, value, world_size)})
    numbers = {key: 1 if _matches(key[1], value, world_size) else value for key, value in global_state.numbers.items()}
    return replace(global_state, numbers=numbers)


def _namespaces(copy: Training) -> list[dict[str, Any]]:
    return [vars(owner) for owner in (copy.workload, *copy.model.modules())]


def _matches(name: str, value: Any, world_size: int) -> bool:
    return type(value) is int and value == world_size and _NAMES.search(name) is not None
