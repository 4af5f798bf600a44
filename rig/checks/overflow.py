"""Losses that are not finite, and updates that GradScaler skips. Neither gives an optimizer a bad gradient to see."""

from rig.checks.finding_log import FindingLog, RawFinding
from rig.report.wording import count
from rig.store.events import Event, Loss, Overflowed, Updating
from rig.store.reader import Step

NON_FINITE = ("gradient.non-finite", "step.non-finite")
_LASTING_LOSSES = 2
_LASTING_SKIPS = 4  # a scaler that has found its range skips one update now and then, or a few at a spike


class Overflows:
    def __init__(self, log: FindingLog) -> None:
        self._log = log
        # By rank: the first of the present run of them, and its length.
        self._losses: dict[int, tuple[Event, int]] = {}
        self._skips: dict[int, tuple[Event, int]] = {}
        self._updated: set[int] = set()
        self._skipped = 0

    def see(self, step: Step) -> None:
        for rank, events in step.events.items():
            for event in events:
                if isinstance(event, Loss) and event.value is not None:
                    self._losses.pop(rank, None)
                elif isinstance(event, Updating):
                    self._updated.add(rank)
                    self._skips.pop(rank, None)
                elif isinstance(event, Loss | Overflowed):
                    runs = self._losses if isinstance(event, Loss) else self._skips
                    first, length = runs.get(rank, (event, 0))
                    runs[rank] = (first, length + 1)
                    self._skipped += isinstance(event, Overflowed) and rank == 0

    def finish(self) -> None:
        if self._skipped:
            self._log.skip("gradient", count(self._skipped, "update"), "GradScaler skipped them")
        if self._log.first(*NON_FINITE):
            return
        lasting = {rank: run for rank, run in self._losses.items() if run[1] >= _LASTING_LOSSES}
        message = "The loss is not finite from here to the end."
        if not lasting:
            lasting = {r: run for r, run in self._skips.items() if run[1] >= _LASTING_SKIPS and r in self._updated}
            message = "GradScaler found the gradients not finite, and skipped every update from here to the end."
        for rank, (first, _) in lasting.items():
            self._log.add(RawFinding("gradient.non-finite", message, ranks=[rank], step=first.step, time=first.time))
