"""Healthy reasons for which one process on the global batch computes other gradients than the ranks do."""

import math
import re
from dataclasses import replace
from typing import Any

from rig import virtual
from rig.replay.distance import Rule, compare, exceeds, plus, widened
from rig.replay.trace import Gradients, Trace
from rig.store.measurements import Difference
from rig.training.randomness import State
from rig.training.setup import Training

_WORLD_SIZE = re.compile(r"world|(ranks|replicas|gpus|devices|proc\w*)$|^ws$", re.IGNORECASE)


def because_of(quirks: dict[str, None]) -> str:
    names = {"random numbers": "dropout or other random numbers"}
    return f"{' and '.join(names.get(quirk, quirk) for quirk in quirks)} make it differ from the shards"


def divides_by_a_constant(alone: Trace, of_the_run: Gradients, ranks: int) -> bool:
    """Whether a reduction by hand is right, and has the world size written into it."""
    with virtual.suspended():
        raw, applied = widened(alone.backward, of_the_run), widened(alone.applied, of_the_run)
        undone = {name: plus(None, each, ranks) for name, each in applied.items()}
        return not any(exceeds(compare(each, raw, Rule())) for each in (undone, of_the_run))


def kept_world_size(copy: Training, global_state: State, world_size: int) -> str | None:
    """The name of a variable that still tells the lone process that it has peers."""
    attributes = [item for owner in _owners(copy) for item in owner.items()]
    variables = [(name, value) for (_, name), value in global_state.numbers.items()]
    return next((name for name, value in (*attributes, *variables) if _keeps(name, value, world_size)), None)


def forget_world_size(copy: Training, global_state: State, world_size: int) -> State:
    """Set all such variables to 1: in the copy, and in the state that is returned."""
    for owner in _owners(copy):
        owner.update({name: 1 for name, value in owner.items() if _keeps(name, value, world_size)})
    numbers = {key: 1 if _keeps(key[1], value, world_size) else value for key, value in global_state.numbers.items()}
    return replace(global_state, numbers=numbers)


def off_by_the_world_size(differences: list[Difference], world_size: int) -> bool:
    """As it is where the step uses a value that was derived from the world size, such as a share's length."""
    scales = [each.scale for each in differences if each.scale]
    return any(math.isclose(scale, world_size**power, rel_tol=0.02) for scale in scales for power in (1, -1))


def _owners(copy: Training) -> list[dict[str, Any]]:
    return [vars(owner) for owner in (copy.workload, *copy.model.modules())]


def _keeps(name: str, value: Any, world_size: int) -> bool:
    return type(value) is int and value == world_size and _WORLD_SIZE.search(name) is not None
