"""Checks that a pipeline's schedule does not divide the gradients of an earlier call again."""

from rig.checks.check import JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.store.events import DividedAgain


class StageGradientCheck(JournalCheck):
    family = "gradient"

    def see(self, step: PairedStep) -> Outputs:
        for rank, event in step.of(DividedAgain):
            if rank in step.updates.get(event.name, ()):
                message = (
                    f"The schedule ran again before the update, and divided the earlier gradient of {event.name} by "
                    f"{event.divisor} once more."
                )
                raw = RawFinding("gradient.divided-again", message, event.name, where=event.where, subject="schedule")
                yield self.at(rank, event, raw)
