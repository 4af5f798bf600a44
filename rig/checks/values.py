"""Compares the tensors of checkpoints, models and optimizers, however each is divided among the ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from rig.checks import sketches
from rig.checks.sketches import Vector
from rig.store.events import Value

K = TypeVar("K", bound=Hashable)
Parts = list[tuple[int, Value]]  # of one tensor, each with its rank

_LEAST_TOLERANCE = 2e-5


def gather(by_rank: Mapping[int, Iterable[Value]], key: Callable[[Value], K]) -> dict[K, Parts]:
    found: dict[K, Parts] = defaultdict(list)
    for rank, values in by_rank.items():
        for value in values:
            found[key(value)].append((rank, value))
    return dict(found)


def are_equal(ours: Parts, theirs: Parts) -> bool | None:
    """`None` if the shapes differ, or if a part that is needed was not recorded."""
    same_place = {(rank, each.shape, each.part): each for rank, each in theirs}
    pairs = [(each, same_place.get((rank, each.shape, each.part))) for rank, each in ours]
    if all(other is not None for _, other in pairs):
        return all(is_equal(each, other) for each, other in pairs if other is not None)
    shapes = {each.shape for _, each in (*ours, *theirs)}
    if len(shapes) > 1 or (one := _whole(ours)) is None or (other := _whole(theirs)) is None:
        return None
    return _are_close(one, other, ours[0][1].dtype, theirs[0][1].dtype)


def is_equal(one: Value, other: Value) -> bool:
    ours, theirs = Vector.of(one.sketch), Vector.of(other.sketch)
    if one.shape != other.shape or ours is None or theirs is None:
        return one.shape == other.shape and ours is theirs
    return _are_close(ours, theirs, one.dtype, other.dtype)


def _whole(parts: Parts) -> Vector | None:
    distinct = {each.part: each for _, each in reversed(parts)}
    values = [distinct[""]] if "" in distinct else list(distinct.values())
    vectors = [vector for each in values if (vector := Vector.of(each.sketch)) is not None]
    complete = len(vectors) == len(values) and sum(each.size for each in values) == math.prod(values[0].shape)
    return sketches.whole(vectors) if complete else None


def _are_close(one: Vector, other: Vector, *dtypes: str) -> bool:
    """A load may round to another dtype."""
    rounding = 4 * max(map(sketches.roundoff, dtypes)) if len(set(dtypes)) > 1 else 0
    return one.distance(other) <= max(_LEAST_TOLERANCE, rounding) * max(one.norm, other.norm)
