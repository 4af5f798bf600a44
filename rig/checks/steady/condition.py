"""What a step's values must have in common with the last step that the checks saw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rig.store.segments import count_until
from rig.store.steps import Window

Windows = Mapping[int, Window]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]


class Condition:
    """It is built from each rank's window of two rows. The later windows begin with two rows that are known to hold."""

    bytes_per_step = 0
    """The memory that it needs for each step of a window."""

    def start(self, steps: int) -> None:
        """The next windows have at most so many rows."""

    def see(self, rank: int, window: Window) -> int:
        """How many of the window's rows hold, as far as this rank shows. The ranks come in order."""
        return len(window.rows)

    def finish(self, steps: int) -> int:
        """How many hold, of the rows that every rank had."""
        return steps


def as_before(pattern: NDArray[Any]) -> int:
    """`pattern` has a row for each of a window's rows but the first. All must equal its first, which the checks saw."""
    return 1 + count_until((pattern != pattern[0]).reshape(len(pattern), -1).any(axis=1))


def indices(numbers: list[int]) -> Indices | slice:
    """A slice if possible, since that takes a view and not a copy."""
    first = numbers[0] if numbers else 0
    consecutive = numbers == [*range(first, first + len(numbers))]
    return slice(first, first + len(numbers)) if consecutive else np.array(numbers, np.intp)
