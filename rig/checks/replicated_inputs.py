"""Checks that the ranks of a tensor-parallel group give their layers the same input."""

from collections import defaultdict
from dataclasses import replace

from rig.checks import sketches
from rig.checks.check import JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.sketches import Vector
from rig.checks.updates import PairedStep
from rig.report.wording import numbered
from rig.store.events import ReplicatedInput

_LEAST_TOLERANCE = 1e-4


class ReplicatedInputCheck(JournalCheck):
    family = "data"

    def see(self, step: PairedStep) -> Outputs:
        groups: dict[tuple[int, ...], dict[int, list[ReplicatedInput]]] = defaultdict(lambda: defaultdict(list))
        for rank, event in step.of(ReplicatedInput):
            groups[event.ranks][rank].append(event)
        for by_rank in groups.values():
            first, *rest = sorted(by_rank)
            for index, (reference, *events) in enumerate(zip(*map(by_rank.__getitem__, [first, *rest]), strict=False)):
                yield Count(len(rest))
                if others := [rank for rank, each in zip(rest, events, strict=True) if _differs(each, reference)]:
                    message = (
                        f"{numbered('Rank', sorted(by_rank))} are a tensor-parallel group, and must give each layer "
                        f"the same input. One of shape {list(reference.shape)} differs on {numbered('rank', others)} from "
                        f"rank {first}'s."
                    )
                    raw = RawFinding(
                        "data.inputs-differ", message, None, others, where=reference.where, subject="input"
                    )
                    yield self.at(
                        others[0], reference, replace(raw, case="If the first input matches" if index else None)
                    )
                    break


def _differs(one: ReplicatedInput, other: ReplicatedInput) -> bool:
    if (one.shape, one.fingerprint) != (other.shape, other.fingerprint):
        return True
    ours, theirs = Vector.of(one.sketch), Vector.of(other.sketch)
    if ours is None or theirs is None:  # such as a mask that holds infinities
        return ours is not theirs
    return ours.distance(theirs) > max(_LEAST_TOLERANCE, 4 * sketches.roundoff(one.dtype)) * max(ours.norm, theirs.norm)
