"""No loss may exceed a limit."""

from functools import cache

import numpy as np

from rig.checks.steady.condition import Condition, Indices, Windows, indices
from rig.store.events import Loss
from rig.store.segments import count_until
from rig.store.steps import Window
from rig.store.templates import Column, Template


class LossLimit(Condition):
    def __init__(self, windows: Windows, limit: float) -> None:
        self._limit, columns_of = limit, cache(_columns)
        self._columns = {rank: columns_of(window.template) for rank, window in windows.items()}

    def see(self, rank: int, window: Window) -> int:
        losses = window.template.section(window.rows[2:], "wide")[:, self._columns[rank]]
        return 2 + count_until((np.abs(losses) > self._limit).any(axis=1))


def _columns(template: Template) -> Indices | slice:
    return indices([each.value for each in template.columns_of(Loss) if isinstance(each.value, Column)])
