"""Checks for losses that are not finite, and updates that GradScaler skips. No optimizer sees those gradients."""

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding, Skip
from rig.checks.updates import PairedStep
from rig.report.wording import count
from rig.store.events import Event, Loss, Overflowed, Updating

_LASTING_LOSSES = 2
_LASTING_SKIPS = 4  # a scaler that has found its range skips one update now and then, or a few at a spike


class OverflowCheck(JournalCheck):
    family = "gradient"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # By rank: the first event of the current streak, and the streak's length.
        self._losses: dict[int, tuple[Event, int]] = {}
        self._skips: dict[int, tuple[Event, int]] = {}
        self._updated: set[int] = set()
        self._skipped = 0
        self._masks: set[str] = set()  # parameters that were not finite from the start
        self._reached_optimizer = False  # then the gradient or step check reports the overflow

    def see(self, step: PairedStep) -> tuple[()]:
        for _, update in step.each_update():
            before, after = update.before, update.after
            if not before.finite:
                self._masks.add(before.name)
            self._reached_optimizer |= before.gradient is not None and before.gradient.peak is None
            self._reached_optimizer |= after is not None and not after.finite and before.name not in self._masks
        for rank, event in step.of(Event):
            if isinstance(event, Loss) and event.value is not None:
                self._losses.pop(rank, None)
            elif isinstance(event, Updating):
                self._updated.add(rank)
                self._skips.pop(rank, None)
            elif isinstance(event, Loss | Overflowed):
                streaks = self._losses if isinstance(event, Loss) else self._skips
                first, length = streaks.get(rank, (event, 0))
                streaks[rank] = (first, length + 1)
                self._skipped += isinstance(event, Overflowed) and rank == 0
        return ()

    def finish(self) -> Outputs:
        if self._skipped:
            yield Skip(count(self._skipped, "update"), "GradScaler skipped them")
        lasting = {rank: first for rank, (first, length) in self._losses.items() if length >= _LASTING_LOSSES}
        message = "The loss is not finite from here to the end."
        if not lasting:
            lasting = {r: first for r, (first, n) in self._skips.items() if n >= _LASTING_SKIPS and r in self._updated}
            message = "GradScaler found the gradients not finite, and skipped every update from here to the end."
        for rank, first in () if self._reached_optimizer else lasting.items():
            yield RawFinding("gradient.non-finite", message, ranks=[rank], step=first.step, time=first.time)
