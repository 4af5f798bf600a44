"""Checks that the ranks of a tensor-parallel group give their layers the same input."""

from collections import defaultdict

from rig.checks import sketches
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.copies import inputs_of
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.ranks import split_by_majority
from rig.checks.sketches import Vector
from rig.checks.updates import PairedStep
from rig.report.wording import numbered
from rig.store.events import Fed, ModelParallel, ReplicatedInput

_LEAST_TOLERANCE = 1e-4


class ReplicatedInputCheck(JournalCheck):
    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._compiled: set[tuple[int, ...]] = set()

    def see(self, step: PairedStep) -> Outputs:
        self._compiled.update(event.ranks for _, event in step.of(ModelParallel) if event.compiled)
        for group in sorted(self._compiled):
            yield from self._compare_batches(step, group)
        groups: dict[tuple[int, ...], dict[int, list[ReplicatedInput]]] = defaultdict(lambda: defaultdict(list))
        for rank, event in step.of(ReplicatedInput):
            groups[event.ranks][rank].append(event)
        for by_rank in groups.values():
            first, *rest = ranks = sorted(by_rank)
            for index, (reference, *events) in enumerate(zip(*(by_rank[rank] for rank in ranks), strict=False)):
                yield Count(len(rest))
                if others := [rank for rank, each in zip(rest, events, strict=True) if _differs(each, reference)]:
                    message = (
                        f"{numbered('Rank', ranks)} are a tensor-parallel group, and must give each layer the same "
                        f"input. One of shape {list(reference.shape)} on {numbered('rank', others)} differs from "
                        f"rank {first}'s."
                    )
                    case = "If the batches match" if _batches_match(step, ranks, otherwise=index > 0) else None
                    raw = RawFinding(
                        "data.inputs-differ", message, None, others, where=reference.where, subject="input", case=case
                    )
                    yield self.at(others[0], reference, raw)
                    break

    def _compare_batches(self, step: PairedStep, ranks: tuple[int, ...]) -> Outputs:
        yield Skip("the inputs of compiled tensor-parallel layers", "only the model's own inputs can be read")
        inputs = {rank: each for rank, each in inputs_of(step).items() if rank in ranks}
        later_stage = any(min(self.ranks[rank].stages, default=0) for rank in inputs)  # its input may be sharded
        if len(inputs) > 1 and not later_stage and (others := split_by_majority(inputs)[1]):
            message = (
                f"{numbered('Rank', ranks)} are a tensor-parallel group, and the model's input differs on "
                f"{numbered('rank', others)}. That is right only if each has its own part of one batch."
            )
            raw = RawFinding("data.inputs-differ", message, None, others, subject="input", severity="warning")
            yield self.at(others[0], dict(step.of(Fed))[others[0]], raw)


def _batches_match(step: PairedStep, ranks: list[int], otherwise: bool) -> bool:
    """Under sequence parallelism each rank has its own part of the batch, so different inputs prove nothing."""
    batches = {tuple(fed.inputs for at, fed in step.of(Fed) if at == rank) for rank in ranks}
    return (len(batches) == 1 and any(batches.pop())) or otherwise


def _differs(one: ReplicatedInput, other: ReplicatedInput) -> bool:
    if (one.shape, one.fingerprint) != (other.shape, other.fingerprint):
        return True
    ours, theirs = Vector.of(one.sketch), Vector.of(other.sketch)
    if ours is None or theirs is None:  # such as a mask that holds infinities
        return ours is not theirs
    tolerance = max(_LEAST_TOLERANCE, 4 * sketches.roundoff(one.dtype))
    return ours.distance(theirs) > tolerance * max(ours.norm, theirs.norm)
