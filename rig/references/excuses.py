"""Healthy reasons for which one process on the global batch computes other gradients than the ranks do."""

import re

from rig import virtual
from rig.references.distance import Rule, compare, exceeds, plus, widened
from rig.references.randomness import State
from rig.references.trace import Gradients, Trace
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


def kept_world_size(copy: Training, surroundings: State, world_size: int) -> str | None:
    """The name of a variable that still tells the lone process that it has peers."""
    attributes = [item for owner in (copy.workload, *copy.model.modules()) for item in vars(owner).items()]
    variables = [(name, value) for (_, name), value in surroundings.numbers.items()]
    kept = (name for name, value in (*attributes, *variables) if type(value) is int and value == world_size)
    return next(filter(_WORLD_SIZE.search, kept), None)
