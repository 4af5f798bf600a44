"""Puts the times of all ranks on rank 0's clock, since the clocks of hosts differ.

No rank ends a step in which DDP reduced before every rank has begun that step's backward pass. That bounds each offset
from both sides, to within about a step.
"""

from math import inf

from rig.checks.ranks import RankState
from rig.store.events import Phase, Reduced
from rig.store.steps import Step


class Clocks:
    def __init__(self, ranks: dict[int, RankState]) -> None:
        self._ranks = ranks
        self._entered: dict[int, tuple[float, int]] = {}  # the last step's backward pass: its time, and its reduction
        self._ahead: dict[int, tuple[float, float]] = {}  # the lower and upper bound of each rank's offset

    def see(self, step: Step) -> None:
        ended, backward, entered = dict[int, float](), dict[int, float](), self._entered
        for rank, phase in step.of(Phase):  # a step's first phase follows the wait for the device
            ended.setdefault(rank, phase.time)
            if phase.name == "backward":
                backward.setdefault(rank, phase.time)
        for rank in entered.keys() & ended.keys() if 0 in entered and 0 in ended else ():
            if entered[rank][1] == entered[0][1]:
                self._narrow(rank, entered[rank][0] - ended[0], ended[rank] - entered[0][0])
        self._entered = {
            rank: (backward[rank], reduced.index)
            for rank, reduced in step.of(Reduced)
            if reduced.by == "DDP" and rank in backward and self._reduces_with_all(rank)
        }

    def common(self, rank: int, time: float) -> float:
        """If the bounds allow an offset of zero, as on one host, the time is not changed."""
        least, most = self._ahead.get(rank, (-inf, inf))
        return time if least <= 0 <= most else time - (least + most) / 2

    def _reduces_with_all(self, rank: int) -> bool:
        return (wrapping := self._ranks[rank].wrapping) is not None and len(wrapping.ranks) == len(self._ranks)

    def _narrow(self, rank: int, least: float, most: float) -> None:
        """Bounds that contradict the earlier ones replace them: the clock has drifted, or been set."""
        before = self._ahead.get(rank, (-inf, inf))
        both = max(least, before[0]), min(most, before[1])
        self._ahead[rank] = both if both[0] <= both[1] else (least, most)
