"""Did fresh objects that loaded a checkpoint make the step as the uninterrupted run did?"""

from collections.abc import Iterator

from rig.checks.finding_log import RawFinding
from rig.store.measurements import Lost, Resumed

_CODE = "step.lost-on-resume"


def raw_findings(resumed: Resumed) -> Iterator[RawFinding]:
    """State that training does not read may be a statistic for the log: losing it is a warning."""
    effect = "The resumed step was the same, but later ones need not be."
    if (difference := resumed.difference) is not None:
        effect = (
            f"In the resumed step, the {difference.what} of {difference.tensor} differs from the uninterrupted run's: "
            f"relative error {difference.error:.2g}, threshold {difference.threshold:.2g}."
        )
        if not resumed.lost:
            unseen = "All that the model, the optimizers and the workload visibly hold was restored."
            yield RawFinding(_CODE, f"{effect}\n{unseen} The step depends on something else.", difference.tensor)
    explained = any(each.trained for each in resumed.lost)
    # A lost scheduler takes the learning rate with it.
    scheduler = any(each.kind == "scheduler" for each in resumed.lost)
    for lost in resumed.lost:
        if lost.kind != "setting" or not scheduler:
            matters = lost.trained or (difference is not None and not explained)
            yield RawFinding(
                _CODE,
                f"{_subject(lost)} after the checkpoint is loaded.\n{effect}",
                lost.name,
                severity=None if matters else "warning",
                case="For a tensor attribute" if lost.kind == "attribute" else None,
            )


def _subject(lost: Lost) -> str:
    if lost.kind in ("optimizer", "setting"):
        return f"{lost.what} for {lost.name} is not what it was"
    trained = ", a trained attribute," if lost.kind == "attribute" and lost.trained else ""
    return f"{lost.name}{trained} has not got {lost.what} back"
