"""Lays out the page's table of modules: which rows are folded, and how long each bar is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rig.store.report import Deviation, ModuleErrors

MOST_UNFOLDED = 40
DECADES = 4  # a bar's scale runs this many powers of ten to each side of the tolerance
_NEIGHBOURS = 5


@dataclass(frozen=True)
class Stretch:
    """Consecutive rows."""

    modules: list[ModuleErrors]
    folded: bool

    @property
    def wrong(self) -> int:
        return sum(_worst_ratio(each) > 1 for each in self.modules)


def stretches(modules: Sequence[ModuleErrors]) -> Iterator[Stretch]:
    """A long table shows its ends, and the rows around the first wrong module, or else around the largest error."""
    focus = max(range(len(modules)), key=lambda row: (modules[row].first_wrong, _worst_ratio(modules[row])))

    def is_folded(row: int) -> bool:
        return len(modules) > MOST_UNFOLDED and min(row, abs(row - focus), len(modules) - 1 - row) > _NEIGHBOURS

    for folded, rows in groupby(range(len(modules)), is_folded):
        own = [modules[row] for row in rows]
        yield Stretch(own, folded and len(own) > 1)


def deviations(module: ModuleErrors) -> tuple[Deviation | None, ...]:
    return module.output, module.output_gradient, module.parameter_gradients


def ratio(deviation: Deviation) -> float:
    """The error as a multiple of its tolerance."""
    if deviation.error <= 0:
        return 0.0
    return deviation.error / deviation.threshold if deviation.threshold > 0 else math.inf


def bar(deviation: Deviation) -> int:
    """Its length as a percentage. The tolerance is at 50."""
    clamped = max(10.0**-DECADES, min(10.0**DECADES, ratio(deviation)))
    return round(50 + 50 * math.log10(clamped) / DECADES)


def _worst_ratio(module: ModuleErrors) -> float:
    return max((ratio(each) for each in deviations(module) if each), default=0.0)
