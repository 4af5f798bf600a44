"""No loss may exceed a limit."""

import numpy as np

from rig.checks.steady.condition import Condition, holding
from rig.store.events import Loss
from rig.store.steps import Window
from rig.store.templates import Column


class LossLimit(Condition):
    def __init__(self, limit: float) -> None:
        self._limit = limit

    def see(self, rank: int, window: Window) -> int:
        columns = [each.value for each in window.template.columns_of(Loss) if isinstance(each.value, Column)]
        losses = window.template.section(window.rows[2:], "wide")[:, columns]
        return 2 + holding((np.abs(losses) > self._limit).any(axis=1))
