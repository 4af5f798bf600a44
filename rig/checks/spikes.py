"""Checks that no update is dominated by one rank's batch, whose loss is out of all proportion to the others."""

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.steady.condition import Condition, Windows
from rig.checks.steady.losses import LossLimit
from rig.checks.updates import PairedStep
from rig.report.wording import numbered
from rig.store.events import Loss

_FEWEST_STEPS, _FIRST_STEPS = 3, 4
_LOSS, _GRADIENT = 1000, 10  # times the usual


class SpikeCheck(JournalCheck):
    """A loss that rises on all ranks may be a new phase of the training. A clipped or skipped spike does no harm.

    The usual loss and gradient are the largest of the first steps, and of those that have exceeded the limit.
    """

    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps, self._loss, self._gradient = 0, 0.0, 0.0

    def see(self, step: PairedStep) -> Outputs:
        losses = _losses(step)
        spiking = {rank for rank, _, value in losses if value > _LOSS * self._loss}
        if not losses or (self._steps >= _FIRST_STEPS and not spiking):
            return
        gradients = (each.before.gradient for _, each in step.each_update())
        peak = max((each.peak or 0 for each in gradients if each), default=0)
        rank, event, largest = max(losses, key=lambda each: each[2])
        others = [value for rank, _, value in losses if rank not in spiking]
        usual, applied = max([self._loss, *others]), peak > _GRADIENT * self._gradient > 0
        if others and applied and self._steps >= _FEWEST_STEPS and largest > _LOSS * usual > 0:
            message = (
                f"The loss on {numbered('rank', spiking)} is {largest:.3g}. On the other ranks and in the first steps "
                f"it is at most {usual:.3g}. The update applied {peak / self._gradient:.0f} x the usual gradient."
            )
            yield self.at(rank, event, RawFinding("data.loss-spike", message, ranks=sorted(spiking), subject="loss"))
        self._steps, self._loss, self._gradient = self._steps + 1, max(self._loss, largest), max(self._gradient, peak)

    def is_steady(self, step: PairedStep) -> bool:
        return self._steps >= _FIRST_STEPS or not _losses(step)

    def conditions(self, windows: Windows) -> list[Condition]:
        return [LossLimit(windows, _LOSS * self._loss)]

    @property
    def applies(self) -> bool:
        return len(self.ranks) > 1


def _losses(step: PairedStep) -> list[tuple[int, Loss, float]]:
    return [(rank, each, abs(each.value)) for rank, each in step.of(Loss) if each.value is not None]
