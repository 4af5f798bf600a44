"""Checks that the learning rates of a pipeline's stages follow one schedule."""

import math
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.store.events import Updating


class StageRateCheck(JournalCheck):
    """Under one schedule, equal learning rates stay equal, and different ones change together."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._earlier: dict[tuple[int, int], tuple[float, float]] = {}  # by pair of ranks, their first rates

    def see(self, step: PairedStep) -> Outputs:
        firsts = {rank: each for rank, each in reversed([*step.of(Updating)]) if each.groups}
        for rank, event in firsts.items():
            first = next(iter(self.context.copies.pipeline(rank)), rank)
            if first == rank or first not in firsts or firsts[first].optimizer != event.optimizer:
                continue
            ours, theirs = (_rate(each) for each in (event, firsts[first]))
            our_start, their_start = self._earlier.setdefault((rank, first), (ours, theirs))
            parted = our_start == their_start != 0 and not math.isclose(ours, theirs, rel_tol=1e-4)
            if parted or (ours == our_start) != (theirs == their_start):
                message = (
                    f"The stages follow different schedules. The learning rate went from {their_start:.4g} to "
                    f"{theirs:.4g} on rank {first}, and from {our_start:.4g} to {ours:.4g} on rank {rank}."
                )
                raw = RawFinding("step.hyperparameters-differ", message, ranks=[rank], subject="stages")
                yield self.at(rank, event, replace(raw, where=event.where, severity="warning"))


def _rate(event: Updating) -> float:
    """0 if the optimizer chooses its own."""
    try:
        return float(event.groups[0].get("lr", 0))
    except ValueError:
        return 0.0
