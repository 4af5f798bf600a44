"""Checks that a step gives the same result when new objects load a checkpoint and repeat it."""

from collections.abc import Iterator

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.updates import PairedStep
from rig.store.events import Unchecked
from rig.store.measurements import RESHARDING, Lost, Resumed

_CODE = "step.lost-on-resume"


class ResumeCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._resumed, self._obstacles = False, dict[str, None]()

    def see(self, step: PairedStep) -> Outputs:
        self._obstacles |= {each.reason: None for _, each in step.of(Unchecked) if each.what == "the resume"}
        for reason in dict.fromkeys(each.reason for _, each in step.of(Unchecked) if each.what == RESHARDING):
            yield RawFinding("run.not-checked", f"The resume at another world size was not compared.\n{reason}")
        for rank, resumed in step.of(Resumed):
            self._resumed = True
            yield Count(resumed.compared)
            yield from (self.at(rank, resumed, raw) for raw in _findings(resumed))

    def finish(self) -> Outputs:
        if self.plan.resume is not None and not self._resumed and self.context.finished:
            yield RawFinding("run.not-checked", "\n".join(["The resume was not compared.", *self._obstacles]))


def _findings(resumed: Resumed) -> Iterator[RawFinding]:
    """State that training does not read may be a statistic for the log: losing it is a warning."""
    effect = "The resumed step was the same, but later steps may differ."
    if resumed.world_sizes is not None:
        effect = "It was saved at world size {}, and loaded at {}.".format(*resumed.world_sizes)
    if (difference := resumed.difference) is not None:
        effect = (
            f"In the resumed step, the {difference.what} of {difference.tensor} differs from the uninterrupted run's: "
            f"relative error {difference.error:.2g}, threshold {difference.threshold:.2g}."
        )
        if not resumed.lost:
            unseen = "All visible state of the model, the optimizers and the workload was restored."
            yield RawFinding(_CODE, f"{effect}\n{unseen} The step depends on something else.", difference.tensor)
    explained = any(each.trained for each in resumed.lost)
    # A lost scheduler takes the learning rate with it.
    scheduler = any(each.kind == "scheduler" for each in resumed.lost)
    for lost in resumed.lost:
        if lost.kind != "setting" or not scheduler:
            matters = lost.trained or (difference is not None and not explained)
            message = f"{_subject(lost)} after the checkpoint is loaded.\n{effect}"
            case = "For a tensor attribute" if lost.kind == "attribute" else None
            case = "At another world size" if resumed.world_sizes else case
            yield RawFinding(_CODE, message, lost.name, severity=None if matters else "warning", case=case)


def _subject(lost: Lost) -> str:
    if lost.kind in ("optimizer", "setting"):
        return f"{lost.what} for {lost.name} is not restored"
    trained = ", a trained attribute," if lost.kind == "attribute" and lost.trained else ""
    return f"{lost.name}{trained} did not get {lost.what} back"
