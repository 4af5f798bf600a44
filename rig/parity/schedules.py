"""Compares the course of the learning rate. A rate that is only scaled with the world size is no fault."""

import math
from collections.abc import Iterator, Sequence

from rig.store.parity import Mismatch
from rig.store.report import Skipped
from rig.store.traces import StepTrace, Trace

_OTHER_RATES = ("initial_lr", "max_lr", "min_lr")  # schedulers keep them in the parameter groups


def compare(got: Trace, want: Trace) -> list[Mismatch | Skipped]:
    pairs = list(zip(got.steps, want.steps, strict=False))
    # With a larger batch than it asked for, the reference may also have planned for another number of steps.
    comparable = not want.oversize
    for step, (ours, theirs) in enumerate(pairs):
        counts = ours.scheduler_steps[0], theirs.scheduler_steps[0]
        if step and all(counts) and counts[0] != counts[1]:
            return [Mismatch(kind="scheduler-steps", step=step, certain=comparable, factors=counts, where=ours.where)]
    by_library = any(ours.scheduler_steps[1] != theirs.scheduler_steps[1] for ours, theirs in pairs)
    notes: list[Mismatch | Skipped] = []
    for group in pairs[0][0].settings if pairs else ():
        rates = [[each.settings.get(group, {}).get("lr") for each in pair] for pair in pairs]
        ratios = [(n, x / y) for n, (x, y) in enumerate(rates) if isinstance(x, float) and isinstance(y, float) and y]
        step, changed = next(((n, r) for n, r in ratios if not math.isclose(r, ratios[0][1], rel_tol=1e-3)), (0, None))
        if changed is not None and comparable and not by_library:
            factors, where = (ratios[0][1], changed), got.steps[step].where
            return [Mismatch(kind="schedule", step=step, certain=False, tensor=group, factors=factors, where=where)]
        if changed is not None:
            reason = (
                "a library steps it once for each rank" if by_library else "it follows the size of the global batch"
            )
            notes = [Skipped(what="the schedule of the learning rate", reason=reason)]
        elif ratios and not notes and not math.isclose(ratios[0][1], 1, rel_tol=1e-3):
            allowed = (
                "each update was divided by its rate"
                if group in got.fused
                else "both updates were made with the ranks' rate"
            )
            reason = f"it is {ratios[0][1]:.3g} x that of one process; {allowed}"
            notes = [Skipped(what="the learning rate", reason=reason)]
    return [*notes, *dict.fromkeys(_without_a_ratio(pairs))]


def _without_a_ratio(pairs: Sequence[tuple[StepTrace, StepTrace]]) -> Iterator[Skipped]:
    """A replay overwrites every setting with the ranks', so a difference shows nowhere else."""
    for ours, theirs in pairs:
        for group, settings in ours.settings.items():
            for key, value in settings.items():
                other = theirs.settings.get(group, {}).get(key, value)
                if other != value and (key != "lr" or not other) and key not in _OTHER_RATES:
                    reason = "it differs from that of one process; both updates were made with the ranks' value"
                    yield Skipped(what=f"the optimizer's {key}", reason=reason)
