"""Checks that the stages of a pipeline scale their gradients by one factor."""

import math
from collections import defaultdict

from rig.checks.check import JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.shards import WITHOUT_WRAPPER, common_factor
from rig.checks.updates import PairedStep
from rig.store.events import Rescaled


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
