"""Checks what must hold between the stages of torch's pipeline, and between the calls of its schedule."""

import math
from collections import defaultdict
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.shards import WITHOUT_WRAPPER, common_factor
from rig.checks.updates import PairedStep
from rig.store.events import DividedAgain, Rescaled, Shuffled, Updating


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


class StageFactorCheck(JournalCheck):
    """A stage that clips by the norm of its own gradients does not train as the whole model would."""

    family = "step"

    def see(self, step: PairedStep) -> Outputs:
        pipelines: dict[tuple[int, ...], dict[int, tuple[Rescaled, float, float]]] = defaultdict(dict)
        for rank, event in step.of(Rescaled):
            state = self.ranks[rank]
            if found := common_factor([each for each in event.gradients if each.name in state.staged]):
                pipelines[state.model_parallel.get("pipeline", (rank,))].setdefault(rank, (event, *found))
        for stages in (each for each in pipelines.values() if len(each) > 1):
            yield Count()
            low, *_, high = sorted(stages, key=lambda rank: stages[rank][1])
            (event, least, tolerance), most = stages[low], stages[high][1]
            if not math.isclose(least, most, rel_tol=max(tolerance, stages[high][2])):
                message = (
                    f"Between backward and the update, the stages' gradients were multiplied by different factors: "
                    f"{least:.4g} on rank {low}, and {most:.4g} on rank {high}."
                )
                raw = RawFinding(
                    "step.shards-scaled-unequally",
                    message,
                    ranks=sorted({low, high}),
                    where=event.where,
                    severity="warning",
                    case=WITHOUT_WRAPPER,
                    subject="stages",
                )
                yield self.at(low, event, raw)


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


class StageSampleCheck(JournalCheck):
    """The first stage gets the inputs and the last one the targets, each from its own loader."""

    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._compared = False

    def see(self, step: PairedStep) -> Outputs:
        passes = {(rank, (each.where, each.size)): each for rank, each in step.of(Shuffled)}
        for (first, sampler), ours in passes.items():
            if (last := self._last_of(first)) is None or (theirs := passes.get((last, sampler))) is None:
                continue
            self._compared = True
            yield Count()
            same_head = all(one == other for one, other in zip(ours.head, theirs.head, strict=False))
            if not same_head or (ours.shard, ours.seed) != (theirs.shard, theirs.seed):
                message = (
                    f"Rank {first} gives the pipeline its inputs, and rank {last} the targets, "
                    "but their samplers draw different samples."
                )
                # Without a DistributedSampler, the last stage may only count the batches.
                raw = RawFinding("data.inputs-differ", message, where=theirs.where, case="In a pipeline")
                yield self.at(last, theirs, raw if ours.shard else replace(raw, severity="warning"))

    def finish(self) -> Outputs:
        if not self._compared and any(self._last_of(rank) is not None for rank in self.ranks):
            yield Skip("whether the last stage's targets belong to the inputs", "no shuffled epoch was seen on both")

    def _last_of(self, first: int) -> int | None:
        """The rank with the last stage, if this one has only the first."""
        if 0 not in self.ranks[first].stages:
            return None
        pipeline = (rank for rank in self.ranks[first].model_parallel.get("pipeline", ()) if rank in self.ranks)
        last = max(pipeline, key=lambda rank: max(self.ranks[rank].stages, default=-1), default=first)
        return None if last == first else last
