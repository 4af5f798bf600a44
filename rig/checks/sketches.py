"""Arithmetic on the linear sketches in journals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from rig.store.events import Sketch

_ROUNDOFF = {"bfloat16": 2**-8, "float16": 2**-11}
HALF_UNDERFLOW = 2**-24
MOST_TOLERANCE, LEAST_FACTOR_TOLERANCE = 0.25, 1e-4
_LEAST_TOLERANCE = 2e-5  # healthy fp32 stays under 5e-7, and one dropped row in 8,192 gives 6e-4
_SQUARES_UNDERFLOW = 2**-60  # below this, the norm of a sketch is not reliable


class Vector(Struct, frozen=True, gc=False):
    projections: tuple[float, ...]
    norm: float

    @classmethod
    def of(cls, sketch: Sketch | None) -> "Vector | None":
        """`None` if it is missing or not finite."""
        numbers: Any = sketch
        return None if not sketch or len(sketch) < 2 or None in sketch else cls(tuple(numbers[:-1]), numbers[-1])

    def times(self, factor: float) -> "Vector":
        return Vector(tuple(factor * each for each in self.projections), abs(factor) * self.norm)

    def distance(self, other: "Vector", scale: float = 1) -> float:
        """An estimate of the norm of `self - scale * other`."""
        gaps = [ours - scale * theirs for ours, theirs in zip(self.projections, other.projections, strict=False)]
        return math.hypot(*gaps) / math.sqrt(len(gaps))

    def multiple_of(self, other: "Vector", tolerance: float) -> float | None:
        """The factor `k` for which this equals `k * other` within `tolerance`, if there is one."""
        if not (square := sum(each * each for each in other.projections)):
            return None
        scale = sum(ours * theirs for ours, theirs in zip(self.projections, other.projections, strict=False)) / square
        return scale if self.distance(other, scale) <= tolerance * max(1, abs(scale)) else None


def mean(vectors: Sequence[Vector]) -> Vector:
    """Its norm is the mean of the norms, since rounding errors scale with that."""
    columns = zip(*(vector.projections for vector in vectors), strict=False)
    return Vector(tuple(sum(column) / len(vectors) for column in columns), sum(v.norm for v in vectors) / len(vectors))


def whole(parts: Sequence[Vector]) -> Vector:
    """Of a tensor, from the sketches of its shards or of the terms of a sum."""
    columns = zip(*(part.projections for part in parts), strict=False)
    return Vector(tuple(map(sum, columns)), math.hypot(*(part.norm for part in parts)))


def roundoff(dtype: str | None) -> float:
    """The relative error of one rounding. Sketches are no finer than float32."""
    return _ROUNDOFF.get(dtype or "", 2**-24)


def relative_tolerance(dtype: str, ranks: Any, repeats: Any) -> Any:
    """What rounding can do to a reduction. This and `tolerance` take numbers or arrays."""
    return roundoff(dtype) * (6 + ranks + repeats / 2)


def tolerance(dtype: str, ranks: Any, repeats: Any, size: Any, wanted: Any, largest: Any) -> Any:
    """For a reduced gradient. `wanted` is the norm of the mean, and `largest` the greater of that and its own."""
    relative = relative_tolerance(dtype, ranks, repeats)
    allowed = np.maximum(relative, _LEAST_TOLERANCE) * largest
    if dtype == "float16":
        allowed += 4 * ranks * HALF_UNDERFLOW * np.maximum(size, 0) ** 0.5
    elif dtype != "bfloat16":
        # Rounding errors scale with the sum of the terms' magnitudes, which can exceed the norm by this factor.
        allowed = np.maximum(allowed, relative * wanted * repeats**0.5)
    return allowed + _SQUARES_UNDERFLOW


def least_projection(dtype: str) -> float:
    """Relative to the norm. If the projections are all smaller by chance, rounding alone can change their factor."""
    return 0.4 * roundoff(dtype) / factor_tolerance(dtype)


def factor_tolerance(dtype: str) -> float:
    """Relative, for the factor by which a gradient was multiplied."""
    return max(LEAST_FACTOR_TOLERANCE, 4 * roundoff(dtype))
