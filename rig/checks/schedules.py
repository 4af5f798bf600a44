"""Checks that a schedule sets the learning rate that training uses, from where training stands, and until it ends."""

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.report.wording import count
from rig.store.events import Misscheduled, Updating

_CODE = "step.schedule-misplaced"
_FEWEST_IDLE = 3
_PROBLEMS = {
    "restarted": ("step.lost-on-resume", "For a scheduler", "is at its start, and the optimizer's state was restored"),
    "overrun": (_CODE, None, "has been stepped beyond its `T_max`, so the learning rate rises again"),
    "repeated": (_CODE, "On a plateau", "is stepped again with the same value, which counts as no improvement"),
    "detached": (_CODE, "If it has another optimizer", "sets the rate of an optimizer that makes no update"),
}


class ScheduleCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._had_rate: set[int] = set()
        self._idle: dict[int, tuple[Updating, int]] = {}  # by rank: the first update since the rate ended, and how many

    def see(self, step: PairedStep) -> Outputs:
        for rank, each in step.of(Misscheduled):
            code, case, words = _PROBLEMS[each.problem]
            raw = RawFinding(code, f"{each.scheduler} {words}.", where=each.where, severity="warning", case=case)
            yield self.at(rank, each, raw)
        for rank, events in step.events.items():
            updates = [each for each in events if isinstance(each, Updating)]
            rates = [group.get("lr", "") for each in updates for group in each.groups]
            if any(rate != "0" and not rate.startswith("-") for rate in rates):
                self._had_rate.add(rank)
                self._idle.pop(rank, None)
            elif rates and rank in self._had_rate:
                first, steps = self._idle.get(rank, (updates[0], 0))
                self._idle[rank] = first, steps + 1 + step.repeats

    def finish(self) -> Outputs:
        for rank, (first, steps) in self._idle.items():
            if steps >= _FEWEST_IDLE:
                message = f"The learning rate has run down to zero, and training goes on for {count(steps, 'step')}."
                yield self.at(rank, first, RawFinding(_CODE, message, where=first.where))
