"""Hashes, counters and settings that were equal in both of the last two steps must stay equal."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from rig.checks.ranks import RankState
from rig.checks.steady.condition import Condition, Flags, Indices, Windows
from rig.store.segments import count_until
from rig.store.steps import Window
from rig.store.templates import Label, Template, Words

_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


@dataclass(frozen=True)
class _Columns:
    compared: slice  # from the first column that is shared to the last
    classes: Indices  # of each of those; arbitrary for one that is not shared
    shared: Flags | None  # None: they all are

    @classmethod
    def of(cls, classes: Indices, shared: Flags) -> "_Columns":
        compared = slice(count_until(shared), len(shared) - count_until(shared[::-1]))
        return cls(compared, classes[compared], None if shared[compared].all() else shared[compared])


class Equalities(Condition):
    """It needs no list of replica groups, so it covers every comparison across ranks that a check makes.

    Of different shards, the checks compare only the step counts. Their hashes are often equal by chance, as those of
    zero gradients are.
    """

    def __init__(self, windows: Windows, ranks: Mapping[int, RankState]) -> None:
        numbers: defaultdict[object, int] = defaultdict(count(1).__next__)
        labels: dict[Template, Words] = {}
        keys = []
        for rank, window in windows.items():
            if (template := window.template) not in labels:
                labels[template] = np.array([numbers[each] for each in template.columns[1]], "u8")
            own = labels[template]
            if boxes := {name: numbers[each.boxes[name]] for name, each in ranks[rank].shardings.items()}:
                own = own | _boxes_of(template.columns[1], boxes) << np.uint64(32)
            # A collision only adds a class that does not hold, and then the checks see the step.
            keys.append(_ODD @ np.vstack([template.section(window.rows, "exact"), own]))
        _, firsts, inverse, counts = np.unique(np.concatenate(keys), True, True, True)
        shared, is_first = counts > 1, np.zeros(len(inverse), bool)
        is_first[firsts[shared]] = True
        classes, stops = np.maximum(np.cumsum(shared) - 1, 0) * shared, np.cumsum([len(each) for each in keys])[:-1]
        self._columns: dict[int, _Columns] = {}
        self._firsts: dict[int, Indices] = {}  # the columns that give their classes' values
        known: dict[bytes, _Columns] = {}
        for rank, found, first in zip(windows, np.split(inverse, stops), np.split(is_first, stops), strict=True):
            if (key := classes[found].tobytes() + shared[found].tobytes()) not in known:
                known[key] = _Columns.of(classes[found], shared[found])
            self._columns[rank] = columns = known[key]
            self._firsts[rank] = np.flatnonzero(first[columns.compared])
        self._width = max(1, int(shared.sum()))
        self.bytes_per_step = 8 * self._width
        self.start(0)

    def start(self, steps: int) -> None:
        self._values = np.zeros((steps, self._width), np.uint64)
        self._wanted: tuple[_Columns | None, Words] = None, self._values

    def see(self, rank: int, window: Window) -> int:
        columns, firsts = self._columns[rank], self._firsts[rank]
        own = window.template.section(window.rows, "exact")[:, columns.compared]
        if len(firsts):
            self._values[: len(own), columns.classes[firsts]] = own[:, firsts]
        if len(firsts) or self._wanted[0] is not columns:
            self._wanted = columns, self._values.take(columns.classes, axis=1)
        differs = own != self._wanted[1][: len(own)]
        if columns.shared is not None:
            differs &= columns.shared
        return count_until(differs.any(axis=1)) if differs.any() else len(own)


def _boxes_of(labels: list[Label], boxes: Mapping[str, int]) -> Words:
    return np.array([0 if key == "step" else boxes.get(parameter, 0) for key, parameter, _ in labels], "u8")
