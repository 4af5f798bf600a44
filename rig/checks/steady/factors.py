"""Between backward and the update, all shards' gradients must have been multiplied by one factor."""

import numpy as np

from rig.checks import sketches
from rig.checks.steady.condition import Condition, Windows
from rig.store.events import Rescaled
from rig.store.segments import count_until
from rig.store.steps import Window
from rig.store.templates import SKETCH, Column


class Factors(Condition):
    def __init__(self, windows: Windows) -> None:
        self._columns = {}
        for rank, window in windows.items():
            events = window.template.columns_of(Rescaled)
            finite = [e for each in events for e in each.gradients if {type(e.local), type(e.reduced)} == {Column}]
            if finite:
                columns = np.array([(each.local, each.reduced, each.size) for each in finite], np.intp).T
                limits = [(sketches.factor_tolerance(e.dtype), sketches.least_projection(e.dtype)) for e in finite]
                self._columns[rank] = columns, np.array(limits).T
        self.start(0)

    def start(self, steps: int) -> None:
        self._least, self._most = np.full(steps, np.inf), np.full(steps, -np.inf)
        self._tolerance = np.zeros(steps)

    def see(self, rank: int, window: Window) -> int:
        steps, section = len(window.rows), window.template.section
        if rank not in self._columns:
            return steps
        (local, reduced, size), (tolerance, least) = self._columns[rank]
        before = section(window.rows, "local").reshape(steps, -1, SKETCH)[:, local // SKETCH].astype(float)
        after = section(window.rows, "reduced").reshape(steps, -1, SKETCH)[:, reduced // SKETCH].astype(float)
        telling = (before[..., -1] != 0) & (section(window.rows, "size")[:, size] > 1)
        with np.errstate(all="ignore"):
            squares = np.square(before[..., :-1]).sum(axis=2)
            factors = (after * before)[..., :-1].sum(axis=2) / squares
            telling &= np.sqrt(squares / (SKETCH - 1)) >= 0.999 * least * before[..., -1]
        for kept, choose, values in (
            (self._least, np.minimum, np.where(telling, factors, np.inf)),
            (self._most, np.maximum, np.where(telling, factors, -np.inf)),
            (self._tolerance, np.maximum, telling * tolerance),
        ):
            kept[:steps] = choose(kept[:steps], choose.reduce(values, axis=1))
        return steps

    def finish(self, steps: int) -> int:
        """A shard that no factor explains gives no finding, so it does no harm to count its nearest factor."""
        least, most = self._least[:steps], self._most[:steps]
        with np.errstate(all="ignore"):
            alike = most - least <= 3.99 * self._tolerance[:steps] * np.maximum(abs(least), abs(most))
        return max(2, count_until(~(alike | (least > most))))
