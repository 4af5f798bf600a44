"""The ranks' batches and random generators must differ where they did, and a generator must not return to a state."""

from collections.abc import Iterable

import numpy as np

from rig.checks.steady.condition import Condition, Windows, as_before
from rig.store.events import Fed
from rig.store.segments import count_until
from rig.store.steps import Window
from rig.store.templates import Column, Words, word


class FirstPasses(Condition):
    """A field of each rank's first forward pass must be the same on all ranks, or not, as in the last step."""

    def __init__(self, windows: Windows, field: str) -> None:
        self._columns: dict[int, tuple[int, int]] = {}  # by rank: its place in `_values`, and its column
        for rank, window in windows.items():
            values = (getattr(each, field) for each in window.template.columns_of(Fed))
            if isinstance(column := next((each for each in values if each != ""), None), Column):
                self._columns[rank] = len(self._columns), column
        self.start(0)

    def start(self, steps: int) -> None:
        self._values: Words = np.zeros((len(self._columns), steps), np.uint64)

    def see(self, rank: int, window: Window) -> int:
        if found := self._columns.get(rank):
            self._values[found[0], : len(window.rows)] = window.template.section(window.rows, "exact")[:, found[1]]
        return len(window.rows)

    def finish(self, steps: int) -> int:
        values = self._values[:, 1:steps]
        return as_before((values == values[:1]).all(axis=0))


class Generators(FirstPasses):
    def __init__(self, windows: Windows, earlier: Iterable[str]) -> None:
        super().__init__(windows, "generators")
        self._earlier = np.array(sorted({0, *map(word, earlier)}), np.uint64)

    def finish(self, steps: int) -> int:
        values = self._values[:, :steps].T
        moved, new = values[1:] != values[:-1], values[2:]
        returned = self._earlier.take(self._earlier.searchsorted(new), mode="clip") == new
        return min(super().finish(steps), as_before(moved), 2 + count_until((returned & moved[1:]).any(axis=1)))
